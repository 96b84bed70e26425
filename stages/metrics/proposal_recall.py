"""Proposal quality, by the metrics of Uijlings et al. (2013)."""

import numpy as np

from rcnn.stages.ops.boxes import as_boxes, box_iou


def compute_best_overlaps(proposals: np.ndarray, object_boxes: np.ndarray) -> np.ndarray:
    """Return the highest IoU of each of `(m, 4)` objects with `(n, 4)` proposals; 0 without proposals."""
    return box_iou(as_boxes(object_boxes), as_boxes(proposals)).max(axis=1, initial=0)


def compute_recall(best_overlaps: np.ndarray, *, iou_threshold: float = 0.5) -> float:
    """Return the fraction of `(m,)` best overlaps that are at least `iou_threshold`; 0 without objects."""
    return float(np.mean(best_overlaps >= iou_threshold)) if len(best_overlaps) else 0.0


def compute_mabo(best_overlaps: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean over classes of the average best overlap (MABO) of `(m,)` objects; 0 without any."""
    if not len(best_overlaps):
        return 0.0
    _, class_indices = np.unique(labels, return_inverse=True)
    return float(np.mean(np.bincount(class_indices, best_overlaps) / np.bincount(class_indices)))


def compute_proposal_ranks(
    proposals: np.ndarray, object_boxes: np.ndarray, *, iou_threshold: float = 0.5
) -> np.ndarray:
    """Return, per `(m, 4)` object, the rank from 1 of the first proposal at `iou_threshold`, or infinity."""
    is_covered = box_iou(object_boxes, proposals) >= iou_threshold
    return np.where(is_covered, np.arange(1, len(proposals) + 1), np.inf).min(axis=1, initial=np.inf)
