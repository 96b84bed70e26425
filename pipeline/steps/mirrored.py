"""pool5 of one image's mirrored positives."""

from typing import TYPE_CHECKING

from rcnn.engine.context import StepContext
from rcnn.engine.step import ExternalInput
from rcnn.steps.pool5 import Pool5Step

if TYPE_CHECKING:
    import numpy as np


class MirroredStep(Pool5Step):
    """With the dependency `proposals`, the positives of fine-tuning. Otherwise, those of the SVMs."""

    kind = "mirrored"
    is_mirrored = True

    def extend_declarations(self) -> None:
        super().extend_declarations()
        if "proposals" in self.dependencies:
            self.setting_keys += ("finetune.positive_iou",)
            self.external_inputs += (ExternalInput.LABELS,)

    def load_boxes(self, context: StepContext, index: int) -> "np.ndarray":
        import numpy as np

        from rcnn.datasets.ground_truth import create_ground_truth
        from rcnn.stages.ops.matcher import BACKGROUND, label_regions

        boxes = super().load_boxes(context, index)
        if "proposals" not in context.inputs:
            return boxes
        truth = create_ground_truth(context.samples[index], context.classes)
        boxes = np.vstack([boxes, truth.boxes])
        return boxes[
            label_regions(boxes, truth, positive_iou=context.settings.finetune.positive_iou) > BACKGROUND
        ]
