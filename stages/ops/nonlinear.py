"""The classifier and the regressor of plugins whose estimators are not linear, and their stored arrays.

A class with such an estimator has zeros for its weights and bias. This module imports no scikit-learn.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rcnn.stages.common.structures import RegionFeatures
from rcnn.stages.ops.classifier import Classifier
from rcnn.stages.ops.regressor import Regressor

# From float32 `(n, d)` features to `(n,)` scores or `(n, 4)` deltas.
type Predict = Callable[[np.ndarray], np.ndarray]

# The label of the model that separates objects of any class from the background.
ANY_OBJECT = -1
# The number of regions whose features are in memory at a time.
BLOCK_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class NonlinearClassifier(Classifier):
    """`estimators` are by label. That of `ANY_OBJECT` is the negated background model."""

    estimators: Mapping[int, Predict]

    def classify(self, features: RegionFeatures) -> tuple[np.ndarray, np.ndarray]:
        scores = self.compute_scores(features)
        if not self.background_bound.size:
            return scores, np.zeros(len(scores), bool)
        object_scores = -(features.compute_scores(self.background_weights) + self.background_bias)
        if ANY_OBJECT in self.estimators:
            apply_estimators({0: self.estimators[ANY_OBJECT]}, features, object_scores)
        return scores, -object_scores[:, 0] > self.background_bound

    def compute_scores(self, features: RegionFeatures) -> np.ndarray:
        estimators = {label: predict for label, predict in self.estimators.items() if label != ANY_OBJECT}
        return apply_estimators(estimators, features, super().compute_scores(features))


@dataclass(frozen=True, kw_only=True)
class NonlinearRegressor(Regressor):
    """`estimators` are by label."""

    estimators: Mapping[int, Predict]

    def predict_deltas(self, features: RegionFeatures) -> np.ndarray:
        return apply_estimators(self.estimators, features, super().predict_deltas(features))


class StoredEstimators(NamedTuple):
    """The name of a plugin, and the uint8 archives of its nonlinear estimators by label."""

    plugin_name: str
    archives: dict[int, np.ndarray]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays `plugin` and `estimator_<label>`, or none if there is no archive."""
        arrays = {f"estimator_{label}": archive for label, archive in self.archives.items()}
        return {"plugin": np.frombuffer(self.plugin_name.encode(), np.uint8), **arrays} if arrays else {}


def split_stored_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], StoredEstimators]:
    """Separate the arrays of `StoredEstimators.to_arrays` from the others."""
    others = dict(arrays)
    plugin_name = others.pop("plugin").tobytes().decode("ascii", "replace") if "plugin" in others else ""
    matches = filter(None, (re.fullmatch(r"estimator_(-1|0|[1-9][0-9]*)", name) for name in arrays))
    return others, StoredEstimators(plugin_name, {int(match[1]): others.pop(match[0]) for match in matches})


def apply_estimators(
    estimators: Mapping[int, Predict], features: RegionFeatures, outputs: np.ndarray
) -> np.ndarray:
    """Write each estimator's predictions for all `n` regions to its column of `outputs`, and return that."""
    for start in range(0, len(outputs) if estimators else 0, BLOCK_ROWS):
        regions = np.arange(start, min(start + BLOCK_ROWS, len(outputs)))
        rows = features.read_rows(regions)
        for column, predict in estimators.items():
            outputs[regions, column] = predict(rows)
    return outputs
