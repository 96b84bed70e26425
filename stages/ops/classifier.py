"""The trained region classifier."""

from dataclasses import dataclass, field

import numpy as np

from rcnn.stages.common.structures import RegionFeatures

# Log-odds beyond this magnitude are compressed, so that float64 never rounds two different scores to the
# same probability.
MAX_LINEAR_LOG_ODDS = 10.0


@dataclass(frozen=True)
class Classifier:
    """A linear classifier of unscaled features, with one calibration sigmoid per class.

    `weights` are `(classes, d)` and `bias` is `(classes,)`. If the scalar `softmax` is true, both have an
    additional first row for the background. `trained` is the `(classes,)` mask of the classes that had a
    positive; the others are never detected. `slope` and `midpoint` are the `(classes,)` sigmoid parameters.

    The `background_*` arrays have one row for the background SVM, or none. A region whose background margin
    exceeds `background_bound` is discarded.
    """

    weights: np.ndarray
    bias: np.ndarray
    softmax: np.ndarray
    trained: np.ndarray
    slope: np.ndarray
    midpoint: np.ndarray
    background_weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    background_bias: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    background_bound: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def classify(self, features: RegionFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(n, classes)` scores, and the `(n,)` mask of discarded background."""
        if not self.background_bound.size:
            scores = self.compute_scores(features)
            return scores, np.zeros(len(scores), bool)
        margins = features.compute_scores(np.vstack([self.weights, self.background_weights]))
        margins += np.concatenate([self.bias, self.background_bias])
        return margins[:, :-1], margins[:, -1] > self.background_bound

    def compute_scores(self, features: RegionFeatures) -> np.ndarray:
        """Return float32 `(n, classes)` scores: the SVMs' margins, or the softmax's log-odds."""
        logits = features.compute_scores(self.weights) + self.bias
        return compute_log_odds(logits) if self.softmax else logits

    def calibrate_scores(self, scores: np.ndarray, labels: np.ndarray | np.integer) -> np.ndarray:
        """Return the float64 probabilities of a true positive, which increase strictly with `scores`.

        `labels` are the class indices of `scores`, and broadcast against them.
        """
        log_odds = self.slope[labels] * (scores.astype(np.float64) - self.midpoint[labels])
        clipped = np.clip(log_odds, -MAX_LINEAR_LOG_ODDS, MAX_LINEAR_LOG_ODDS)
        return 1 / (1 + np.exp(-clipped - np.arcsinh(log_odds - clipped)))


def create_softmax_classifier(weights: np.ndarray, bias: np.ndarray, trained: np.ndarray) -> Classifier:
    """Return the classifier of a softmax layer, with sigmoids that leave its log-odds uncalibrated."""
    return Classifier(weights, bias, np.array(True), trained, np.ones(len(trained)), np.zeros(len(trained)))


def compute_log_odds(logits: np.ndarray) -> np.ndarray:
    """Return log(p / (1 - p)) for the softmax p of `(n, 1 + classes)` logits, without the first column.

    Unlike p, the result does not saturate.
    """
    # Per class, the log-sum-exp of all other columns: those before it, combined with those after it.
    others = np.logaddexp.accumulate(logits, axis=1)[:, :-1]
    suffixes = np.logaddexp.accumulate(logits[:, :1:-1], axis=1)[:, ::-1]
    others[:, :-1] = np.logaddexp(others[:, :-1], suffixes)
    return logits[:, 1:] - others
