"""Assigning training labels to regions by their IoU with the ground truth, and sampling a batch of them."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.ops.boxes import box_iou, find_best_matches, get_crowd_mask

# A positive of class c has the label c + 1.
BACKGROUND = 0
IGNORED = -1
# IoUs that differ by less count as tied.
_IOU_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Matcher:
    """Labels regions by their highest IoU with any object.

    A region is positive at `IoU >= high_threshold`. It is background at `min_iou <= IoU < low_threshold`,
    unless it lies in a crowd. All others are ignored. With `allow_low_quality_matches`, the regions that
    overlap an object best are positive at any IoU above 0.
    """

    high_threshold: float
    low_threshold: float
    _: KW_ONLY
    min_iou: float = 0
    allow_low_quality_matches: bool = False

    def __call__(self, boxes: np.ndarray, ground_truth: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(n,)` labels of `(n, 4)` boxes, and the `(n,)` indices of their best objects."""
        object_indices, ious = find_best_matches(boxes, ground_truth.boxes)
        is_positive = ious >= self.high_threshold
        if self.allow_low_quality_matches:
            iou_matrix = box_iou(boxes, ground_truth.boxes)
            is_best = iou_matrix >= iou_matrix.max(axis=0, initial=0) - _IOU_TOLERANCE
            is_positive |= (is_best & (iou_matrix > 0)).any(axis=1)
        is_background = (self.min_iou <= ious) & (ious < self.low_threshold)
        is_crowd = get_crowd_mask(boxes, ground_truth.crowd_boxes).any(axis=1)
        labels = np.where(is_background & ~is_crowd, BACKGROUND, IGNORED)
        labels[is_positive] = ground_truth.labels[object_indices[is_positive]] + 1
        return labels, object_indices


def label_regions(boxes: np.ndarray, ground_truth: GroundTruth, *, positive_iou: float) -> np.ndarray:
    """Return the `(n,)` labels for fine-tuning on crops, where all below `positive_iou` is background."""
    return Matcher(positive_iou, positive_iou)(boxes, ground_truth)[0]


def sample_regions(
    labels: np.ndarray, rng: np.random.Generator, *, batch_size: int, max_positives: int
) -> np.ndarray:
    """Return up to `batch_size` indices into `labels`: random positives, then random background."""
    positives = rng.permutation(np.flatnonzero(labels > BACKGROUND))[:max_positives]
    background = rng.permutation(np.flatnonzero(labels == BACKGROUND))[: batch_size - len(positives)]
    return np.concatenate([positives, background])
