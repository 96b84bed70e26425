"""The fine-tuned layers of the network that encodes crops."""

from collections.abc import Sequence
from dataclasses import replace

from rcnn.config.schema import Settings
from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import get_backbone_factor
from rcnn.engine.step import Cost, ExternalInput
from rcnn.stages.backbones.layers import LAYER_PREFIXES
from rcnn.stages.backbones.spec import list_implementation_modules
from rcnn.stages.training.step_counts import resolve_step_count
from rcnn.steps.support.training_step import TrainingStep

# By finetune.frozen, for AlexNet on the fast engine.
_GFLOP_PER_STEP = (330, 210, 160, 140, 115, 65)


class FinetuneStep(TrainingStep):
    """Depends on `proposals` or, with all blocks frozen, on pool5 in `features`, `truth` and `mirrored`.

    It also depends on `backbone`, if that stores the initial weights.
    """

    kind = "finetune"
    stage = "finetune"
    setting_keys = ("finetune", "warp", "backbone.name", "backbone.engine", "features.storage")
    reuse_setting = "finetune.keep"

    def extend_declarations(self) -> None:
        self.external_inputs += (ExternalInput.CALIBRATION_SPLIT,)
        if "proposals" in self.dependencies:
            self.external_inputs += (ExternalInput.IMAGES,)

    def get_implementations(self, settings: Settings) -> list[str]:
        return list_implementation_modules("crops", settings.backbone.name, settings.backbone.engine)

    def run(self, context: StepContext) -> bytes:
        import numpy as np

        from rcnn.datasets.ground_truth import create_ground_truth
        from rcnn.datasets.images.decoding import get_box_scale, read_image
        from rcnn.stages.finetune import CropSource, Pool5Source, finetune_network
        from rcnn.steps.support.labeled_regions import load_labeled_regions
        from rcnn.steps.support.lazy_sequence import LazySequence
        from rcnn.steps.support.monitor import StepMonitor, encode_training_result
        from rcnn.steps.support.weights import load_initial_weights
        from rcnn.store.feature_file import StoredFeatures
        from rcnn.store.hdf5 import read_boxes

        def load_image(index: int) -> CropSource | Pool5Source:
            if "features" in context.inputs:
                image = load_labeled_regions(context, "pool5")[index]
                mirrored = StoredFeatures(context.inputs["mirrored"][index], "pool5")
                return Pool5Source(image.boxes, image.ground_truth, image.features, mirrored)
            sample = context.samples[index]
            truth = create_ground_truth(sample, context.classes)
            boxes = np.vstack([read_boxes(context.inputs["proposals"][index]), truth.boxes])
            # A large image is decoded at a reduced size.
            scale = get_box_scale(sample.width, sample.height)
            truth = replace(truth, boxes=truth.boxes / scale, crowd_boxes=truth.crowd_boxes / scale)
            return CropSource(boxes / scale, truth, lambda: read_image(sample.path).pixels)

        settings = context.settings
        result = finetune_network(
            LazySequence(load_image, len(context.samples)),
            load_initial_weights(settings.backbone, context.inputs),
            settings.finetune,
            settings.backbone,
            settings.warp,
            class_count=len(context.classes),
            calibration_indices=select_calibration_indices(context.samples),
            device=context.device,
            jobs=context.jobs,
            monitor=StepMonitor(context),
        )
        return encode_training_result(result, context)

    def validate(self, settings: Settings) -> None:
        from rcnn.steps.support.weight_checks import validate_fc6_input, validate_initial_weights

        layers = list(LAYER_PREFIXES)
        frozen_count = settings.finetune.frozen
        validate_initial_weights(
            settings,
            required_layers=layers[:frozen_count],
            trained_layers=layers[frozen_count:],
            on_crops=True,
            trains_backbone=True,
        )
        validate_fc6_input(settings)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        step_count = resolve_step_count(settings.finetune.steps, len(samples), "crops")
        gflop = step_count * _GFLOP_PER_STEP[settings.finetune.frozen] * get_backbone_factor(settings) ** 0.5
        # The network, and two checkpoints while one replaces the other.
        return Cost(gflop, 1_150_000_000)
