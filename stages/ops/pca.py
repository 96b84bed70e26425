"""PCA over the channels of feature maps. A few components are as accurate as all channels, and faster."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rcnn.stages.common.errors import RcnnError

# A component is divided by this power of its variance. 0.5 would be full whitening.
WHITENING_EXPONENT = 0.25
# The variance floor relative to the first component, which keeps whitening from amplifying noise.
MIN_VARIANCE_RATIO = 1e-4


@dataclass(frozen=True)
class PcaProjection:
    """A float32 `(C,)` mean and `(C, K)` partially whitened principal directions."""

    mean: np.ndarray
    directions: np.ndarray

    def project(self, feature_map: np.ndarray) -> np.ndarray:
        """Project an `(H, W, C)` feature map to `(H, W, K)`."""
        centered = feature_map.reshape(-1, len(self.mean)) - self.mean
        return (centered @ self.directions).reshape(*feature_map.shape[:2], -1)


def fit_pca(feature_maps: Iterable[np.ndarray], *, component_count: int) -> PcaProjection:
    """Fit PCA to `(H, W, C)` feature maps, and keep `min(component_count, C)` components.

    Components are in descending order of variance. Only one feature map is in memory at a time.
    """
    from sklearn.decomposition import PCA  # Detection imports this module, and must not load scikit-learn.

    mean, covariance = _compute_mean_and_covariance(feature_maps)
    if not covariance.trace() > 0:
        raise RcnnError(
            "The backbone's features are constant or not finite. Check the images and backbone.weights."
        )
    # PCA depends on the samples only through their covariance, so 2C rows with that covariance replace them:
    # its Cholesky factor with both signs. The shift makes it positive definite, and changes no direction.
    shift = covariance.trace() + mean @ mean
    factor = np.linalg.cholesky(covariance + shift * np.eye(len(mean)), upper=True)
    samples = np.vstack([factor, -factor]) * np.sqrt(len(mean) - 0.5)
    pca = PCA(min(component_count, len(mean)), svd_solver="covariance_eigh").fit(samples)
    variances = pca.explained_variance_ - shift
    scales = np.maximum(variances, MIN_VARIANCE_RATIO * variances[0]) ** WHITENING_EXPONENT
    return PcaProjection(mean.astype(np.float32), np.array(pca.components_.T / scales, np.float32, order="C"))


def _compute_mean_and_covariance(feature_maps: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    count = 0
    total = gram = np.zeros(())
    for feature_map in feature_maps:
        vectors = feature_map.reshape(-1, feature_map.shape[2])
        count += len(vectors)
        total = total + vectors.sum(axis=0, dtype=np.float64)
        gram = gram + vectors.T @ vectors
    mean = total / count
    return mean, gram / count - np.outer(mean, mean)
