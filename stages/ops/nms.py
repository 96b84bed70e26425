"""Greedy non-maximum suppression (NMS)."""

import numpy as np

from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.kernels.nms import suppress_in_order
from rcnn.stages.ops.boxes import as_boxes, box_area


def nms(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, *, limit: int | None = None
) -> np.ndarray:
    """Return the int64 indices of the boxes that NMS keeps, by descending score.

    `boxes` are `(n, 4)` and `scores` are `(n,)`. A box is suppressed if its IoU with a kept box of a higher
    score exceeds `iou_threshold`. Ties go to the lower index. The search stops after `limit` kept boxes.
    """
    boxes = np.ascontiguousarray(as_boxes(boxes))
    order = np.argsort(-scores, kind="stable")
    max_count = len(boxes) if limit is None else min(limit, len(boxes))
    return suppress_in_order(boxes, box_area(boxes), order, float(iou_threshold), max_count)


def apply_greedy_nms(
    boxes: np.ndarray, scores: np.ndarray, *, settings: DetectSettings, max_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`detect.nms_method=greedy`: return the indices from `nms`, and their unchanged scores."""
    keep = nms(boxes, scores, settings.nms, limit=max_count)
    return keep, scores[keep]
