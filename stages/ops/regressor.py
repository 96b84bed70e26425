"""The trained box regressor."""

from dataclasses import dataclass

import numpy as np

from rcnn.stages.common.structures import RegionFeatures


@dataclass(frozen=True)
class Regressor:
    """One linear model per class: `(classes, 4, d)` weights for unscaled features, `(classes, 4)` biases."""

    weights: np.ndarray
    bias: np.ndarray

    def predict_deltas(self, features: RegionFeatures) -> np.ndarray:
        """Return `(n, classes, 4)` deltas for `decode_boxes`. They are zero for a class without examples."""
        products = features.compute_scores(self.weights.reshape(self.bias.size, -1))
        return products.reshape(-1, *self.bias.shape) + self.bias
