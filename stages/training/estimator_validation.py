"""A trial of a classifier or regressor plugin on synthetic data, so that a run does not fail hours later."""

import logging
import warnings

import numpy as np

from rcnn.stages.common.component import Component
from rcnn.stages.common.components import CLASSIFIERS
from rcnn.stages.common.errors import PluginError
from rcnn.stages.ops.estimators import SCORE_METHODS, FittedEstimator, create_estimator
from rcnn.stages.training.estimator_fitting import extract_linear_model, fit_estimator

logger = logging.getLogger(__name__)

# The second shape is for an estimator that rejects the first, such as `PCA(256)`.
TRIAL_SHAPES = ((100, 20), (1100, 1024))


def validate_estimator_plugin(plugin: Component) -> None:
    """Raise PluginError unless the plugin's estimator can be fitted, can predict, and can be stored."""
    create_estimator(plugin)
    for shape in TRIAL_SHAPES:
        rows = np.random.default_rng(0).random(shape, np.float32)
        is_classifier = plugin.kind == CLASSIFIERS.kind
        targets = (rows[:, 0] > 0.5).astype(np.int64) if is_classifier else rows[:, :4] - 0.5
        with warnings.catch_warnings(action="ignore"):
            try:
                fitted = fit_estimator(plugin, rows, targets, scale=1.0)
            except PluginError as error:
                # scikit-learn's error for an invalid parameter is both a ValueError and a TypeError.
                if not isinstance(error.__cause__, ValueError) or isinstance(error.__cause__, TypeError):
                    raise
                fit_error = error
                continue
            if is_classifier and not any(hasattr(fitted.estimator, name) for name in SCORE_METHODS):
                raise plugin.create_error(f"must return a classifier with {' or '.join(SCORE_METHODS)}")
            if extract_linear_model(fitted, rows) is None:
                store_estimator(fitted, rows)
            return
    logger.warning(
        f"{plugin.display_name} is used untested, because it rejects synthetic features. {fit_error}"
    )


def store_estimator(fitted: FittedEstimator, rows: np.ndarray) -> np.ndarray:
    """Return the archive of an estimator, after checking that it loads and predicts the same for `rows`."""
    from rcnn.stages.ops.estimator_archive import dump_estimator, load_estimator  # skops imports slowly.

    expected = fitted(rows)
    try:
        archive = dump_estimator(fitted)
        if not np.allclose(load_estimator(archive, fitted.plugin)(rows), expected, rtol=1e-3, atol=1e-4):
            raise ValueError("its predictions differ after loading")
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise fitted.plugin.create_error(
            f"returned an estimator that is not linear, and cannot be stored without pickle ({reason}). "
            "Its attributes may hold only arrays, plain Python data and estimators, and no lambda"
        ) from error
    return archive
