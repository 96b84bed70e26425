"""Calling the scikit-learn estimator of a classifier or regressor plugin, and validating its output."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from threadpoolctl import get_cached_controller

from rcnn.stages.common.component import Component, name_image_in_errors
from rcnn.stages.common.components import CLASSIFIERS

SCORE_METHODS = ("decision_function", "predict_proba")
# Added to both probabilities of the log-odds, because trees and neighbors predict exactly 0 and 1.
PROBABILITY_SMOOTHING = 0.001
# A regressor's targets are the deltas times this. Defaults such as SVR's `epsilon` assume unit variance.
TARGET_SCALE = 10.0


@dataclass(frozen=True)
class FittedEstimator:
    """An estimator of `plugin` that was fitted to features times `scale`. Errors start with `subject`."""

    estimator: Any
    scale: float
    plugin: Component
    subject: str = ""

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return the `(n,)` scores or `(n, 4)` deltas of unscaled `(n, d)` features, in their dtype."""
        with guard_estimator_call(self.plugin, self.subject):
            if self.plugin.kind == CLASSIFIERS.kind:
                return self._compute_scores(rows).astype(rows.dtype)
            return (self._call_method("predict", rows, (4,)) / TARGET_SCALE).astype(rows.dtype)

    def _compute_scores(self, rows: np.ndarray) -> np.ndarray:
        if hasattr(self.estimator, "decision_function"):
            return self._call_method("decision_function", rows, ())
        last_step = self.estimator[-1] if isinstance(self.estimator, Pipeline) else self.estimator
        if hasattr(last_step, "predict_joint_log_proba"):  # Naive Bayes: its probabilities round to 0 or 1.
            log_probabilities = self._call_method("predict_log_proba", rows, (2,))
        else:
            probabilities = self._call_method("predict_proba", rows, (2,))
            if probabilities.min() < -PROBABILITY_SMOOTHING / 2:
                raise self.plugin.create_error("returned a negative probability from predict_proba")
            log_probabilities = np.log(probabilities + PROBABILITY_SMOOTHING)
        return log_probabilities[:, 1] - log_probabilities[:, 0]

    def _call_method(self, name: str, rows: np.ndarray, row_shape: tuple[int, ...]) -> np.ndarray:
        # The product is a copy, which the estimator may overwrite.
        outputs = np.asarray(getattr(self.estimator, name)(rows * self.scale), np.float64)
        if outputs.shape != (expected := (len(rows), *row_shape)):
            raise self.plugin.create_error(
                f"must return the shape {expected} from {name}, but returned {outputs.shape}"
            )
        if not (np.abs(outputs) <= np.finfo(np.float32).max).all():
            raise self.plugin.create_error(f"returned NaN or infinite values from {name}")
        return outputs


def create_estimator(plugin: Component) -> Any:
    """Return a new, unfitted estimator of `plugin`, with the seed 0 for every `random_state` of None."""
    estimator = plugin()
    has_kind = is_classifier if plugin.kind == CLASSIFIERS.kind else is_regressor
    with plugin.translate_errors():
        if not isinstance(estimator, BaseEstimator) or not has_kind(estimator):
            raise plugin.create_error(
                f"must return a scikit-learn {plugin.kind}, but returned {estimator!r:.80}. A custom class "
                f"must inherit from ({plugin.kind.title()}Mixin, BaseEstimator), in that order"
            )
        # The function may return the same object every time.
        estimator = clone(estimator)
        seeds = {
            key: 0
            for key, value in estimator.get_params().items()
            if key.rpartition("__")[2] == "random_state" and value is None
        }
        return estimator.set_params(**seeds)


@contextmanager
def guard_estimator_call(plugin: Component, subject: str) -> Iterator[None]:
    """Name `plugin` and `subject` in errors. Limit this thread's OpenMP: rcnn's threads occupy the cores."""
    with (
        name_image_in_errors(subject) if subject else nullcontext(),
        plugin.translate_errors(),
        get_cached_controller().select(user_api="openmp").limit(limits=1),
    ):
        yield
