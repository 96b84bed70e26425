"""Box voting (Gidaris and Komodakis, 2015): a detection becomes the weighted mean of overlapping boxes."""

import numpy as np

from rcnn.stages.kernels.voting import average_overlapping_boxes
from rcnn.stages.ops.boxes import box_area


def vote_boxes(
    boxes: np.ndarray, log_odds: np.ndarray, keep: np.ndarray, *, iou_threshold: float
) -> np.ndarray:
    """Return the float32 `(len(keep), 4)` refined boxes for the indices `keep` that NMS returned.

    `boxes` are `(n, 4)` and `log_odds` are `(n,)`. Every box whose IoU with a kept box is at least
    `iou_threshold` votes. Its weight is the ratio of its odds to the kept box's odds, capped at 1.
    """
    coordinates = np.array(boxes.T, np.float32, order="C")
    return average_overlapping_boxes(
        coordinates, box_area(coordinates.T), log_odds.astype(np.float32), keep, np.float32(iou_threshold)
    )
