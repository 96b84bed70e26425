"""Fitting the estimator of a plugin, and reducing it to weights and a bias if it is linear."""

import threading
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from sklearn.multioutput import MultiOutputRegressor
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import get_tags

from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import PluginError
from rcnn.stages.ops.estimators import TARGET_SCALE, FittedEstimator, create_estimator, guard_estimator_call

# A fit holds several dense copies of its examples.
MAX_CONCURRENT_FITS = 4
# Linearity is verified on about this many examples, up to this fraction of the largest output.
VERIFIED_ROW_COUNT = 32
LINEARITY_TOLERANCE = 1e-4
# The number of unit vectors that are passed to an estimator at a time.
_PROBE_ROWS = 256

# Hold this from reading the examples to the end of the fit.
fit_semaphore = threading.Semaphore(MAX_CONCURRENT_FITS)
# liblinear and libsvm have one random generator per process, so concurrent fits would not be reproducible.
_generator_lock = threading.Lock()


def fit_estimator(
    plugin: Component, rows: np.ndarray, targets: np.ndarray, *, scale: float, subject: str = ""
) -> FittedEstimator:
    """Fit a new estimator to float32 `(n, d)` rows times `scale`.

    `targets` are `(n,)` integers, with 1 for a positive and 0 for a negative, or `(n, 4)` deltas.
    """
    with guard_estimator_call(plugin, subject):
        estimator = create_estimator(plugin)
        if targets.ndim == 2:
            targets = targets * TARGET_SCALE
            if not get_tags(estimator).target_tags.multi_output:
                estimator = MultiOutputRegressor(estimator)
        with _generator_lock if _uses_global_generator(estimator) else nullcontext():
            estimator.fit(rows * scale, targets)
    return FittedEstimator(estimator, scale, plugin, subject)


def extract_linear_model(fitted: FittedEstimator, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return float32 weights and a bias that reproduce `fitted` on `(n, d)` rows and beyond, if any do.

    The weights are for unscaled features: `(d,)` for a classifier, and `(4, d)` for a regressor.
    """
    rows = rows[:: max(1, len(rows) // VERIFIED_ROW_COUNT)].astype(np.float64)
    outputs = fitted(rows)
    tolerance = LINEARITY_TOLERANCE * np.abs(outputs).max()
    # An estimator may reject the inputs that follow, which are unlike any features.
    with suppress(PluginError):
        bias = fitted(np.zeros_like(rows[:1]))[0]
        # Extrapolation reveals a model that is linear only within the range of its examples.
        if np.abs(fitted(-3 * rows) - bias + 3 * (outputs - bias)).max() > 4 * tolerance:
            return None
        for get_weights in _read_coefficients, _probe_weights:
            weights = get_weights(fitted, bias, rows.shape[1])
            if weights is not None and np.abs(rows @ weights.T + bias - outputs).max() <= tolerance:
                return weights.astype(np.float32), bias.astype(np.float32)
    return None


def _read_coefficients(fitted: FittedEstimator, bias: np.ndarray, feature_count: int) -> np.ndarray | None:
    """Return the weights that `coef_` declares, which is faster than probing."""
    coefficients = getattr(fitted.estimator, "coef_", None)
    if not isinstance(coefficients, np.ndarray) or coefficients.size != bias.size * feature_count:
        return None
    return coefficients.reshape(*bias.shape, -1) * (fitted.scale / (TARGET_SCALE if bias.ndim else 1))


def _probe_weights(fitted: FittedEstimator, bias: np.ndarray, feature_count: int) -> np.ndarray:
    """Return the change in the output for each unit vector."""
    outputs = [
        fitted(np.eye(min(_PROBE_ROWS, feature_count - start), feature_count, start))
        for start in range(0, feature_count, _PROBE_ROWS)
    ]
    return (np.concatenate(outputs) - bias).T


def _uses_global_generator(estimator: Any) -> bool:
    return any(
        isinstance(part, LinearSVC | LinearSVR)
        or getattr(part, "solver", None) == "liblinear"
        or getattr(part, "probability", None) is True
        for part in [estimator, *estimator.get_params().values()]
    )
