"""The quantities that several steps' cost estimates share."""

from collections.abc import Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.stages.backbones.spec import get_backbone_spec
from rcnn.stages.common.settings import DEFAULT_IMAGE_SIZE

_TYPICAL_PROPOSAL_COUNT = 2100
# The forward and backward pass of ResNet-18 at the default image size.
BACKBONE_TRAINING_GFLOP = 80.0


def estimate_proposal_count(settings: Settings, samples: Sequence[Sample]) -> int:
    """Return the number of proposals in all of `samples`."""
    return len(samples) * min(settings.proposals.limit or _TYPICAL_PROPOSAL_COUNT, _TYPICAL_PROPOSAL_COUNT)


def get_backbone_factor(settings: Settings) -> float:
    """Return the time per crop, relative to AlexNet on the fast engine."""
    return get_backbone_spec(settings.backbone.name).relative_cost[settings.backbone.engine]


def get_storage_factor(settings: Settings) -> int:
    """Return the size of stored features, relative to quantized ones."""
    return 5 if settings.features.storage == "float32" else 1


def get_area_factor(settings: Settings) -> float:
    """Return the area of a feature map, relative to the default."""
    return ((settings.features.size or DEFAULT_IMAGE_SIZE) / DEFAULT_IMAGE_SIZE) ** 2
