"""The kernel of `ops.voting`."""

import numpy as np

from rcnn.stages.kernels.jit import kernel


@kernel(fastmath=True)
def average_overlapping_boxes(
    coordinates: np.ndarray, areas: np.ndarray, log_odds: np.ndarray, keep: np.ndarray, min_iou: np.float32
) -> np.ndarray:
    """Return the `(len(keep), 4)` voted boxes. `coordinates` are `(4, n)`, so that the IoU vectorizes."""
    x1, y1, x2, y2 = coordinates[0], coordinates[1], coordinates[2], coordinates[3]
    zero = np.float32(0)
    means = np.zeros((len(keep), 4), np.float32)
    is_voter = np.empty(len(areas), np.bool_)
    for position, kept in enumerate(keep):
        left, top, right, bottom = x1[kept], y1[kept], x2[kept], y2[kept]
        kept_area = areas[kept]
        for index in range(len(areas)):
            width = max(min(x2[index], right) - max(x1[index], left), zero)
            intersection = width * max(min(y2[index], bottom) - max(y1[index], top), zero)
            is_voter[index] = intersection >= min_iou * (areas[index] + kept_area - intersection)
        is_voter[kept] = True
        total_weight = zero
        for index in range(len(areas)):
            if is_voter[index]:
                weight = np.exp(min(log_odds[index] - log_odds[kept], zero))
                total_weight += weight
                for axis in range(4):
                    means[position, axis] += weight * coordinates[axis, index]
        means[position] /= total_weight
    return means
