"""pool5 of one image's regions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import (
    estimate_proposal_count,
    get_backbone_factor,
    get_storage_factor,
)
from rcnn.engine.step import Cost, ExternalInput, ModelParts, PerImageStep
from rcnn.stages.backbones.spec import list_implementation_modules

if TYPE_CHECKING:
    import numpy as np


class Pool5Step(PerImageStep):
    """Encodes the dependency `proposals`, or else the ground-truth boxes, with the fine-tuned `network`.

    It also depends on `backbone`, if that stores the initial weights.
    """

    kind = "pool5"
    stage = "features"
    setting_keys: tuple[str, ...] = ("warp", "backbone.name", "backbone.engine", "features.storage")
    external_inputs: tuple[ExternalInput, ...] = (ExternalInput.IMAGES, ExternalInput.WEIGHTS)
    is_mirrored = False

    def extend_declarations(self) -> None:
        if "proposals" not in self.dependencies:
            self.external_inputs += (ExternalInput.GROUND_TRUTH_BOXES,)

    def get_implementations(self, settings: Settings) -> list[str]:
        return list_implementation_modules("crops", settings.backbone.name, settings.backbone.engine)

    def prepare(self, context: StepContext) -> Callable[[int], bytes]:
        from rcnn.datasets.images.decoding import read_image
        from rcnn.inference.encoders.crops import CropEncoder
        from rcnn.steps.support.weights import load_convolution_weights
        from rcnn.store.feature_file import encode_feature_file

        def load_encoder() -> CropEncoder:
            parts = {"network": load_convolution_weights(context.settings.backbone, context.inputs)}
            return CropEncoder(parts, context.settings, context.device)

        encoder = context.get_or_load(("pool5", *context.inputs.get("network", ())), load_encoder)

        def process_image(index: int) -> bytes:
            boxes = self.load_boxes(context, index)
            image = read_image(context.samples[index].path)
            pool5 = encoder.extract_pool5(image, boxes, mirrored=self.is_mirrored, jobs=context.jobs)
            return encode_feature_file("pool5", boxes, pool5)

        return process_image

    def load_boxes(self, context: StepContext, index: int) -> "np.ndarray":
        """Return the `(n, 4)` regions of one image."""
        from rcnn.datasets.ground_truth import create_ground_truth
        from rcnn.store.hdf5 import read_boxes

        if "proposals" in context.inputs:
            return read_boxes(context.inputs["proposals"][index])
        return create_ground_truth(context.samples[index], context.classes).boxes

    def validate(self, settings: Settings) -> None:
        from rcnn.steps.support.weight_checks import validate_initial_weights

        if "network" not in self.dependencies:
            validate_initial_weights(settings, on_crops=True)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        # There are few ground-truth boxes, and about 40 mirrored positives per image.
        region_count = estimate_proposal_count(settings, samples) if "proposals" in self.dependencies else 0
        if self.is_mirrored:
            region_count = min(region_count, 40 * len(samples))
        gflop_per_region = 0.36 * get_backbone_factor(settings) * (settings.warp.size / 227) ** 2
        return Cost(region_count * gflop_per_region, region_count * 2700 * get_storage_factor(settings))

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.stages.backbones.weights import add_reference_output
        from rcnn.steps.support.weights import load_convolution_weights

        if self.split != "test":
            return {}
        weights = load_convolution_weights(settings.backbone, inputs)
        return {"network": add_reference_output(settings.backbone.name, weights)}
