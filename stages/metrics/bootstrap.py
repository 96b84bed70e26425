"""A percentile bootstrap interval of the VOC 2007 mAP, from resampling the images with replacement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rcnn.stages.ops.detection_matching import IGNORED, TRUE_POSITIVE

RESAMPLE_COUNT = 1000
CONFIDENCE_LEVEL = 0.95
SEED = 0
# Time and memory grow with the product of these. Larger sets get no interval.
MAX_IMAGE_COUNT = 1000
MAX_OBJECT_COUNT = 5000
# Below these, a set rarely contains the detector's failure cases, so resampling understates the variance.
MIN_RELIABLE_IMAGE_COUNT = 10
MIN_RELIABLE_OBJECT_COUNT = 30


class ClassMatches(NamedTuple):
    """The `(n,)` scores, match labels and image indices of one class, and its `(images,)` object counts."""

    scores: np.ndarray
    match_labels: np.ndarray
    image_indices: np.ndarray
    object_counts: np.ndarray


def compute_map_interval(classes: Sequence[ClassMatches]) -> dict[str, Any] | None:
    """Return `low`, `high`, `level` and `reliable`, or None for a large set or one without objects.

    `classes` are those that have objects. `reliable` is false for a tiny set, and for a zero-width interval.
    """
    if not classes:
        return None
    object_counts = np.sum([matches.object_counts for matches in classes], axis=0)
    image_count = len(object_counts)
    if image_count > MAX_IMAGE_COUNT or object_counts.sum() > MAX_OBJECT_COUNT:
        return None
    probabilities = np.full(image_count, 1 / image_count)
    image_weights = np.random.default_rng(SEED).multinomial(image_count, probabilities, RESAMPLE_COUNT)
    image_weights = image_weights[image_weights @ object_counts > 0].astype(np.float64)
    maps = np.nanmean([compute_resampled_ap(matches, image_weights) for matches in classes], axis=0)
    low, high = np.quantile(maps, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]).tolist()
    reliable = (
        np.count_nonzero(object_counts) >= MIN_RELIABLE_IMAGE_COUNT
        and object_counts.sum() >= MIN_RELIABLE_OBJECT_COUNT
        and low < high
    )
    return {"low": low, "high": high, "level": CONFIDENCE_LEVEL, "reliable": bool(reliable)}


def compute_resampled_ap(matches: ClassMatches, image_weights: np.ndarray) -> np.ndarray:
    """Return the 11-point AP per row of `(resamples, images)` multiplicities; NaN if a row has no objects."""
    order = np.argsort(-matches.scores, kind="stable")
    order = order[matches.match_labels[order] != IGNORED]
    image_indices = matches.image_indices[order]
    true_positive_ranks = np.flatnonzero(matches.match_labels[order] == TRUE_POSITIVE)

    # Precision peaks only at true positives, so each image's detections are counted between those.
    segment_counts = np.zeros((image_weights.shape[1], len(true_positive_ranks) + 1))
    np.add.at(segment_counts, (image_indices, np.searchsorted(true_positive_ranks, np.arange(len(order)))), 1)
    detection_counts = (image_weights @ segment_counts[:, :-1]).cumsum(axis=1)
    true_positive_counts = image_weights[:, image_indices[true_positive_ranks]].cumsum(axis=1)
    precision = true_positive_counts / np.maximum(detection_counts, 1)

    object_counts = image_weights @ matches.object_counts
    interpolated = [
        precision.max(axis=1, initial=0, where=10 * true_positive_counts >= tenths * object_counts[:, None])
        for tenths in range(11)
    ]
    return np.where(object_counts > 0, np.mean(interpolated, axis=0), np.nan)
