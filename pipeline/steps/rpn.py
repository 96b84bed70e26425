"""A trained RPN, with the backbone's trained blocks, if any."""

from collections.abc import Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.step import Cost
from rcnn.steps.support.training_step import ImageTrainingStep

# The settings of the RPN's layers and examples, which joint training uses too.
RPN_NETWORK_KEYS = tuple(
    f"rpn.{name}" for name in ("sizes", "ratios", "width", "batch", "positive_iou", "negative_iou", "seed")
)


class RpnStep(ImageTrainingStep):
    """Depends on `backbone`, optionally on `map`, and on the `previous` RPN to continue from, if any."""

    kind = "rpn"
    stage = "rpn"
    setting_keys = (
        *RPN_NETWORK_KEYS,
        "rpn.steps",
        "rpn.optimiser",
        "rpn.rate",
        "rpn.decay_every",
        "rpn.new_layer_rate",
    )

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages.rpn import train_rpn
        from rcnn.steps.support.monitor import StepMonitor, encode_training_result
        from rcnn.steps.support.training_images import load_trainable_backbone, load_training_images
        from rcnn.store.hdf5 import read_arrays

        previous_paths = context.inputs.get("previous")
        result = train_rpn(
            load_training_images(context),
            context.settings.rpn,
            context.settings.features,
            backbone=load_trainable_backbone(context),
            initial_weights=read_arrays(previous_paths[0], "rpn") if previous_paths else None,
            device=context.device,
            jobs=context.jobs,
            monitor=StepMonitor(context),
        )
        return encode_training_result(result, context)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        return self.estimate_training_cost(
            settings, steps=settings.rpn.steps, image_count=len(samples), batch_size=1
        )
