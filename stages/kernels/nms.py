"""The kernels of `ops.nms` and `ops.soft_nms`."""

import numpy as np

from rcnn.stages.kernels.jit import kernel


@kernel
def suppress_in_order(
    boxes: np.ndarray, areas: np.ndarray, order: np.ndarray, iou_threshold: float, max_count: int
) -> np.ndarray:
    """Visit `(n, 4)` boxes in `order`, and return the first `max_count` indices that are not suppressed."""
    keep = np.empty(max_count, np.int64)
    count = 0
    for index in order:
        if count == max_count:
            break
        for position in range(count):
            if _compute_iou(boxes, areas, index, keep[position]) > iou_threshold:
                break
        else:
            keep[count] = index
            count += 1
    return keep[:count]


@kernel
def decay_scores(
    boxes: np.ndarray, areas: np.ndarray, scores: np.ndarray, sigma: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of the first `count` boxes of Soft-NMS. `scores` is overwritten."""
    keep = np.empty(count, np.int64)
    kept_scores = np.empty(count)
    for position in range(count):
        best = keep[position] = np.argmax(scores)
        kept_scores[position] = scores[best]
        scores[best] = -1.0  # Below every probability, whatever decays it.
        for index in range(len(boxes)):
            iou = _compute_iou(boxes, areas, index, best)
            if scores[index] > 0 and iou > 0:
                scores[index] *= np.exp(-iou * iou / sigma)
    return keep, kept_scores


@kernel
def _compute_iou(boxes: np.ndarray, areas: np.ndarray, first: int, second: int) -> float:
    width = min(boxes[first, 2], boxes[second, 2]) - max(boxes[first, 0], boxes[second, 0])
    height = min(boxes[first, 3], boxes[second, 3]) - max(boxes[first, 1], boxes[second, 1])
    if min(width, height) <= 0:
        return 0.0
    overlap = width * height
    return overlap / (areas[first] + areas[second] - overlap)
