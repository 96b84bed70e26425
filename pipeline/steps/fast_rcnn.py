"""A trained Fast R-CNN head, with the backbone's trained blocks, if any."""

from collections.abc import Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.step import Cost, ExternalInput
from rcnn.steps.rpn import RPN_NETWORK_KEYS
from rcnn.steps.support.training_step import ImageTrainingStep


class FastRcnnStep(ImageTrainingStep):
    """Depends on `backbone`, optionally on `map`, and on the `previous` head to continue from, if any.

    Without the dependency `proposals`, it trains an RPN jointly with the head.
    """

    kind = "heads"
    stage = "finetune"
    setting_keys: tuple[str, ...] = ("finetune", "heads", "pool")
    # Whether a later step continues from this one, and is calibrated in its place.
    is_intermediate = False

    def extend_declarations(self) -> None:
        super().extend_declarations()
        self.external_inputs += (ExternalInput.CALIBRATION_SPLIT,)
        if "proposals" not in self.dependencies:
            self.setting_keys += (
                *RPN_NETWORK_KEYS,
                "rpn.nms",
                "rpn.training_candidates",
                "rpn.training_limit",
            )

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages.fast_rcnn import train_fast_rcnn
        from rcnn.steps.support.monitor import StepMonitor, encode_training_result
        from rcnn.steps.support.training_images import load_trainable_backbone, load_training_images
        from rcnn.steps.support.weights import load_pinned_weights
        from rcnn.store.hdf5 import read_arrays

        settings = context.settings
        previous_paths = context.inputs.get("previous")
        result = train_fast_rcnn(
            load_training_images(context),
            settings.finetune,
            settings.heads,
            settings.pool,
            settings.features,
            class_count=len(context.classes),
            calibration_indices=select_calibration_indices(context.samples),
            withhold_throughout=self.is_intermediate,
            joint_rpn=None if "proposals" in context.inputs else settings.rpn,
            backbone=load_trainable_backbone(context),
            pretrained_weights=load_pinned_weights(context) if settings.heads.pretrained else None,
            initial_weights=read_arrays(previous_paths[0], "heads") if previous_paths else None,
            device=context.device,
            jobs=context.jobs,
            monitor=StepMonitor(context),
        )
        return encode_training_result(result, context)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        return self.estimate_training_cost(
            settings,
            steps=settings.finetune.steps,
            image_count=len(samples),
            batch_size=settings.heads.photos,
        )


class IntermediateFastRcnnStep(FastRcnnStep):
    """Step 2 of Faster R-CNN. It never sees the images on which step 4 is calibrated."""

    is_intermediate = True
