"""PASCAL VOC's average precision of one class."""

import numpy as np

from rcnn.stages.ops.detection_matching import IGNORED, TRUE_POSITIVE


def compute_precision_recall(match_labels: np.ndarray, object_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and recall at each true positive of `(n,)` match labels in descending rank."""
    ranks = np.flatnonzero(match_labels[match_labels != IGNORED] == TRUE_POSITIVE) + 1
    true_positive_counts = np.arange(1, len(ranks) + 1)
    return true_positive_counts / ranks, true_positive_counts / max(object_count, 1)


def compute_voc_ap(scores: np.ndarray, match_labels: np.ndarray, object_count: int) -> tuple[float, float]:
    """Return the 11-point AP of VOC 2007 and the all-point AP of later years.

    `scores` and `match_labels` (from `match_detections`) are `(n,)`; equal scores keep their order.
    `object_count` excludes difficult objects, and must be positive.
    """
    precision, _ = compute_precision_recall(match_labels[np.argsort(-scores, kind="stable")], object_count)
    # Element k is the maximum precision at a recall of at least (k + 1) / object_count.
    interpolated = np.zeros(object_count)
    interpolated[: len(precision)] = np.maximum.accumulate(precision[::-1])[::-1]
    # Integer arithmetic, because 3 * 0.1 > 3 / 10 would exclude a recall of exactly 0.3.
    required_counts = np.maximum((np.arange(11) * object_count + 9) // 10, 1)
    return float(interpolated[required_counts - 1].mean()), float(interpolated.mean())
