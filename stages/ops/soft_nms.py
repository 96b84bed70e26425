"""`detect.nms_method=soft`: Gaussian Soft-NMS (Bodla et al., 2017)."""

import numpy as np

from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.kernels.nms import decay_scores
from rcnn.stages.ops.boxes import as_boxes, box_area


def apply_soft_nms(
    boxes: np.ndarray, scores: np.ndarray, *, settings: DetectSettings, max_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the first `max_count` selected boxes, and their descending decayed scores.

    `boxes` are `(n, 4)`, and `scores` their `(n,)` probabilities. The best remaining box is selected, and the
    score of every other is multiplied by exp(-IoU² / `soft_sigma`). Ties go to the lower index.
    """
    boxes = np.ascontiguousarray(as_boxes(boxes))
    count = len(boxes) if max_count is None else min(max_count, len(boxes))
    return decay_scores(boxes, box_area(boxes), scores.astype(np.float64), float(settings.soft_sigma), count)
