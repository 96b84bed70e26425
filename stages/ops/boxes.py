"""Box geometry. A box is float32 `[x1, y1, x2, y2]` in pixels from 0, and its width is `x2 - x1`."""

import numpy as np

# A region belongs to a crowd if more than this fraction of its area is inside it, or if it reaches this IoU.
CROWD_AREA_FRACTION = 0.5
CROWD_IOU_THRESHOLD = 0.3


def as_boxes(values: object) -> np.ndarray:
    """Convert a box or a possibly empty sequence of boxes to a float32 `(n, 4)` array."""
    return np.asarray(values, dtype=np.float32).reshape(-1, 4)


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Return the `(n,)` areas of `(n, 4)` boxes, in square pixels."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def box_intersection(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the `(n, m)` pairwise intersection areas of `(n, 4)` and `(m, 4)` boxes."""
    width = np.minimum(boxes1[:, None, 2], boxes2[:, 2]) - np.maximum(boxes1[:, None, 0], boxes2[:, 0])
    height = np.minimum(boxes1[:, None, 3], boxes2[:, 3]) - np.maximum(boxes1[:, None, 1], boxes2[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def box_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the `(n, m)` pairwise IoU of `(n, 4)` and `(m, 4)` boxes. It is 0 for two empty boxes."""
    intersection = box_intersection(boxes1, boxes2)
    union = box_area(boxes1)[:, None] + box_area(boxes2) - intersection
    return intersection / np.maximum(union, 1e-12)


def clip_boxes_to_image(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    """Clip `(..., 4)` boxes to `[0, width]` x `[0, height]`. The result is a new array of the same dtype."""
    return np.clip(boxes, 0, np.array([width, height, width, height], dtype=boxes.dtype))


def find_best_matches(regions: np.ndarray, object_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, per `(n, 4)` region, the index of the `(m, 4)` object with the highest IoU, and that IoU.

    Ties go to the lowest index. Without objects, the index is -1 and the IoU is 0.
    """
    if not len(object_boxes):
        return np.full(len(regions), -1), np.zeros(len(regions), np.float32)
    ious = box_iou(regions, object_boxes)
    return ious.argmax(axis=1), ious.max(axis=1)


def get_crowd_mask(regions: np.ndarray, crowd_boxes: np.ndarray) -> np.ndarray:
    """Return the `(n, k)` mask of which `(n, 4)` region belongs to which `(k, 4)` crowd."""
    is_inside = box_intersection(regions, crowd_boxes) > CROWD_AREA_FRACTION * box_area(regions)[:, None]
    return is_inside | (box_iou(regions, crowd_boxes) >= CROWD_IOU_THRESHOLD)
