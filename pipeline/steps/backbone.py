"""The identity of the initial weights: the checksum of a published file, or the arrays of a plugin."""

import logging
from collections.abc import Mapping, Sequence

from rcnn.config.schema import Settings
from rcnn.engine.context import StepContext
from rcnn.engine.step import ExternalInput, ModelParts, Step
from rcnn.stages.backbones.spec import get_backbone_spec

logger = logging.getLogger(__name__)


class BackboneStep(Step):
    """Stores computed weights, so that all steps, all workers and the model file get the same ones."""

    kind = "backbone"
    stage = "features"
    setting_keys = ("backbone.name", "backbone.seed")
    external_inputs = (ExternalInput.WEIGHTS,)

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages.backbones.weights import load_weights
        from rcnn.steps.support.weights import compute_pretrained_checksum
        from rcnn.store.hdf5 import encode_hdf5

        backbone = context.settings.backbone
        weights = load_weights(backbone) if _has_computed_weights(context.settings) else {}
        checksum = compute_pretrained_checksum(backbone)
        # One weights file may fit two names that normalize images differently.
        return encode_hdf5({"weights": weights}, name=backbone.name, checksum=checksum)

    def is_outdated(self, settings: Settings, paths: Sequence[str]) -> bool:
        """A plugin may load a checkpoint, which is not part of the key."""
        if not _has_computed_weights(settings):
            return False
        import numpy as np

        from rcnn.stages.backbones.weights import load_weights
        from rcnn.store.hdf5 import read_arrays

        stored = read_arrays(paths[0], "weights")
        current = load_weights(settings.backbone)
        # Another CPU may round differently.
        if stored.keys() == current.keys() and all(
            array.shape == current[key].shape and np.allclose(array, current[key], atol=1e-7)
            for key, array in stored.items()
        ):
            return False
        logger.info(f"The weights of {settings.backbone.name} changed, so the steps that use them rerun.")
        return True

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.steps.support.weights import load_convolution_weights

        # The model refers to published weights by checksum. Later steps export computed weights.
        if settings.backbone.weights == "pretrained" or _has_computed_weights(settings):
            return {}
        return {"backbone": load_convolution_weights(settings.backbone, {})}


def build_crop_weights(settings: Settings) -> Step | None:
    """Return the dependency `backbone` of the steps that run on crops, if they need one."""
    return BackboneStep("weights", split="none") if _has_computed_weights(settings) else None


def _has_computed_weights(settings: Settings) -> bool:
    return get_backbone_spec(settings.backbone.name).has_computed_weights
