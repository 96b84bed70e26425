"""Platt scaling: one sigmoid per class maps a score to the probability that a detection is a true positive.

The sigmoids are fitted to detections after NMS, not to all regions. A class may have few such examples or
none, so its sigmoid is regularized toward a pooled one that is fitted to all classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from rcnn.stages.common.structures import Detections, GroundTruth, LabeledRegions
from rcnn.stages.ops.detection_matching import IGNORED, TRUE_POSITIVE, match_detections
from rcnn.stages.ops.nms import nms

NMS_IOU_THRESHOLD = 0.3
# Box regression brings most proposals with this IoU to the 0.5 that evaluation requires.
PROPOSAL_IOU_THRESHOLD = 0.4
# Detections per class and image beyond the number of objects. Lower-ranked ones hardly affect the fit.
EXTRA_DETECTION_COUNT = 10
SLOPE_BOUNDS = (0.05, 200.0)


class Sigmoid(NamedTuple):
    """The probability 1 / (1 + exp(-slope · (score - midpoint)))."""

    slope: float
    midpoint: float


class Prior(NamedTuple):
    """The expected sigmoid, and two standard deviations of the log slope and of the shift in log-odds.

    The pooled sigmoid varies around `mean` by `pooled_stds`, and a class's around that by `class_stds`.
    """

    mean: Sigmoid
    pooled_stds: tuple[float, float]
    class_stds: tuple[float, float]


# An SVM with few positives scores unseen objects between -1 and 0. The scale of its margins varies widely.
MARGIN_PRIOR = Prior(Sigmoid(4.0, -0.5), pooled_stds=(1.0, 3.0), class_stds=(0.3, 1.0))
# A training batch has a far higher fraction of positives than an image, so a softmax is overconfident. Its
# log-odds vary little between datasets, and a wider prior would fit the noise of a few calibration images.
LOG_ODDS_PRIOR = Prior(Sigmoid(1.0, 2.0), pooled_stds=(0.1, 0.5), class_stds=(0.1, 0.5))
# For scores that are normalized to -1 for a typical hard negative, and to 1 for a typical training positive.
NORMALIZED_PRIOR = Prior(Sigmoid(4.0, 0.0), pooled_stds=(1.0, 3.0), class_stds=(0.3, 1.0))


class CalibrationExamples(NamedTuple):
    """The `(n,)` class labels, uncalibrated scores and boolean targets of some detections."""

    labels: np.ndarray
    scores: np.ndarray
    is_true_positive: np.ndarray


def collect_calibration_examples(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    ground_truth: GroundTruth,
    *,
    iou_threshold: float = 0.5,
) -> CalibrationExamples:
    """Apply NMS to one image's `(k, n, 4)` boxes and `(n, k)` scores for `(k,)` labels, and match the result.

    `iou_threshold` is that of a true positive. Ignored detections are omitted.
    """
    is_kept = np.zeros(scores.shape, bool)
    for column, label in enumerate(labels):
        limit = EXTRA_DETECTION_COUNT + int((ground_truth.labels == label).sum())
        is_kept[nms(boxes[column], scores[:, column], NMS_IOU_THRESHOLD, limit=limit), column] = True
    regions, columns = np.nonzero(is_kept)
    detections = Detections(boxes[columns, regions], labels[columns], scores[regions, columns])
    match_labels = match_detections(detections, ground_truth, iou_threshold=iou_threshold)
    fields = (detections.labels, detections.scores, match_labels == TRUE_POSITIVE)
    return CalibrationExamples(*(field[match_labels != IGNORED] for field in fields))


def collect_proposal_examples(
    image: LabeledRegions, scores: np.ndarray, labels: np.ndarray
) -> CalibrationExamples:
    """Collect examples from unregressed proposals, given the `(n, k)` scores of all regions of `image`."""
    proposals = image.proposals
    boxes = np.broadcast_to(proposals, (len(labels), *proposals.shape))
    return collect_calibration_examples(
        boxes, scores[: len(proposals)], labels, image.ground_truth, iou_threshold=PROPOSAL_IOU_THRESHOLD
    )


def fit_sigmoids(
    examples: Sequence[CalibrationExamples], class_count: int, prior: Prior
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(class_count,)` slopes and midpoints. Without examples, they are those of `prior.mean`."""
    empty = CalibrationExamples(np.empty(0, np.int64), np.empty(0), np.empty(0, bool))
    labels, scores, targets = map(np.concatenate, zip(empty, *examples, strict=True))
    pooled = _fit_sigmoid(scores, targets, prior.mean, prior.pooled_stds)
    slopes, midpoints = np.empty((2, class_count))
    for label in range(class_count):
        mask = labels == label
        slopes[label], midpoints[label] = _fit_sigmoid(scores[mask], targets[mask], pooled, prior.class_stds)
    return slopes, midpoints


def fit_sigmoids_to_any_scale(
    examples: Sequence[CalibrationExamples], score_ranges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and midpoints for scores of an unknown scale and offset, which may differ by class.

    `score_ranges` are `(classes, 2)`: the typical scores of a hard negative and of a training positive.
    """
    low, high = score_ranges.astype(np.float64).T
    centers = (low + high) / 2
    units = np.where(low == high, 1, np.abs(high - low) / 2)
    normalized = [
        item._replace(scores=(item.scores - centers[item.labels]) / units[item.labels]) for item in examples
    ]
    slopes, midpoints = fit_sigmoids(normalized, len(score_ranges), NORMALIZED_PRIOR)
    return slopes / units, centers + midpoints * units


def _fit_sigmoid(
    scores: np.ndarray, targets: np.ndarray, prior: Sigmoid, stds: tuple[float, float]
) -> Sigmoid:
    """Return the MAP estimate under Gaussian priors on the log slope and on the shift in log-odds."""
    prior_logits = prior.slope * (scores - prior.midpoint)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        gain = np.exp(parameters[0])
        logits = gain * (prior_logits - parameters[1])
        errors = expit(logits) - targets
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + np.square(parameters / stds).sum() / 2
        return loss, np.array([(errors * logits).sum(), -gain * errors.sum()]) + parameters / np.square(stds)

    bounds = [np.log(np.divide(SLOPE_BOUNDS, prior.slope)), (None, None)]
    result = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, method="L-BFGS-B", bounds=bounds)
    log_gain, shift = result.x
    return Sigmoid(prior.slope * np.exp(log_gain), prior.midpoint + shift / prior.slope)
