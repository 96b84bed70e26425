"""Checking the initial weights before a run starts."""

import logging
from collections.abc import Iterable

from rcnn.config.schema import Settings
from rcnn.stages.backbones.layers import CONVOLUTIONS, get_layer_arrays, require_fc6_input_length
from rcnn.stages.backbones.spec import BLOCK_COUNT, get_backbone_spec, list_missing_layers
from rcnn.stages.backbones.weights import load_weights, verify_architecture
from rcnn.stages.common.errors import RcnnError

logger = logging.getLogger(__name__)


def validate_initial_weights(
    settings: Settings,
    *,
    required_layers: Iterable[str] = CONVOLUTIONS,
    trained_layers: Iterable[str] = (),
    on_crops: bool = False,
    trains_backbone: bool = False,
) -> None:
    """Load the weights, and raise RcnnError if they lack a required layer or do not fit the settings.

    Missing `trained_layers` start from random values, which is logged.
    """
    backbone = settings.backbone
    weights = load_weights(backbone)
    verify_architecture(
        backbone,
        weights,
        crop_size=settings.warp.size if on_crops else None,
        frozen_block_count=settings.finetune.frozen if trains_backbone else BLOCK_COUNT,
    )
    missing_layers = list_missing_layers(backbone.name, weights)
    source = f"{backbone.name} with backbone.weights={backbone.weights}"
    if untrained := [layer for layer in required_layers if layer in missing_layers]:
        remedy = "finetune.steps above 0, or svm.layer=pool5"
        if untrained[0] in CONVOLUTIONS:
            remedy = f"finetune.frozen={list(CONVOLUTIONS).index(untrained[0])} with finetune.steps above 0"
        raise RcnnError(
            f"{source} lacks {', '.join(untrained)}, which must be fine-tuned first. Set {remedy}."
        )
    if random_layers := [layer for layer in trained_layers if layer in missing_layers]:
        logger.info(f"{source} lacks {', '.join(random_layers)}: these are trained from a random start.")


def validate_fc6_input(settings: Settings) -> None:
    """Raise RcnnError if the initial weights have an fc6 that does not fit pool5 of a crop."""
    pool5_length = get_backbone_spec(settings.backbone.name).compute_pool5_length(settings.warp.size)
    if not pool5_length:
        return
    weights = load_weights(settings.backbone)
    if "fc6" not in list_missing_layers(settings.backbone.name, weights):
        require_fc6_input_length(get_layer_arrays(weights, "fc6")[0].shape[1], pool5_length)
