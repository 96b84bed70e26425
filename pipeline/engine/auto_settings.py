"""The settings whose `auto` value depends on the training labels.

They change in coarse increments, so that correcting a label rarely invalidates the cache.
"""

import math
import statistics
from collections.abc import Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.stages.common.settings import DEFAULT_IMAGE_SIZE

# The factor of features.size, by the bound on the median object side at the default size, in pixels.
_SCALE_BY_OBJECT_SIDE = {20: 2.0, 32: 1.5}
_PROPOSAL_LIMIT_INCREMENT = 300
_PROPOSALS_PER_OBJECT = 6


def resolve_auto_settings(settings: Settings, samples: Sequence[Sample]) -> Settings:
    """Return `settings` with `features.size` and `proposals.limit` fitted to the training `samples`."""
    return settings.with_overrides(
        {
            "features.size": settings.features.size or _fit_image_size(samples),
            "proposals.limit": settings.proposals.limit or _fit_proposal_limit(samples),
        }
    )


def _fit_image_size(samples: Sequence[Sample]) -> int:
    object_sides = [
        math.sqrt((x2 - x1) * (y2 - y1)) * DEFAULT_IMAGE_SIZE / max(sample.width, sample.height)
        for sample in samples
        for x1, y1, x2, y2 in (annotation.box for annotation in sample.objects if not annotation.crowd)
    ]
    median_side = statistics.median(object_sides or [math.inf])
    scale = next((scale for bound, scale in _SCALE_BY_OBJECT_SIDE.items() if median_side < bound), 1)
    return round(scale * DEFAULT_IMAGE_SIZE)


def _fit_proposal_limit(samples: Sequence[Sample]) -> int:
    proposal_count = _PROPOSALS_PER_OBJECT * max(1, *(len(sample.objects) for sample in samples))
    return math.ceil(proposal_count / _PROPOSAL_LIMIT_INCREMENT) * _PROPOSAL_LIMIT_INCREMENT
