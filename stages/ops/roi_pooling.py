"""RoI mean pooling: the mean of the feature map in every bin of a grid over the region.

The map is interpolated bilinearly and is zero outside the image, as in RoIAlign with infinitely many samples.
A bin's mean is therefore separable: `y_weights @ feature_map @ x_weights`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rcnn.stages.common.settings import PoolSettings
from rcnn.stages.kernels.roi_pooling import accumulate_bins, compute_bin_weights
from rcnn.stages.ops.pca import PcaProjection

# The kernel is fastest when the channel count is a multiple of the SIMD width.
_SIMD_WIDTH = 8


def get_bin_edges(settings: PoolSettings) -> np.ndarray:
    """Return the bin edges along a box that spans [0, 1]: the grid, and a context bin at both ends."""
    grid_edges = np.linspace(0, 1, settings.grid + 1)
    if not settings.context:
        return grid_edges
    return np.array([-settings.context, *grid_edges, 1 + settings.context])


def scale_boxes_to_map(boxes: np.ndarray, map_shape: Sequence[int], width: int, height: int) -> np.ndarray:
    """Convert `(n, 4)` boxes from the pixels of a `width x height` image to its `(H, W, ...)` map."""
    return boxes * np.array([map_shape[1] / width, map_shape[0] / height] * 2, np.float32)


def compute_pooling_weights(
    boxes: np.ndarray, map_shape: Sequence[int], settings: PoolSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(n, bins, H)` y weights and `(n, bins, W)` x weights of boxes in map coordinates."""
    x1, y1, x2, y2 = np.array(boxes.T, np.float64, order="C")
    edges = get_bin_edges(settings)
    return compute_bin_weights(y1, y2, edges, map_shape[0]), compute_bin_weights(x1, x2, edges, map_shape[1])


@dataclass(frozen=True)
class PooledFeatures:
    """`RegionFeatures` that are pooled on demand. `boxes` are in coordinates of the `(H, W, C)` map."""

    feature_map: np.ndarray
    boxes: np.ndarray
    settings: PoolSettings

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return float32 `(len(indices), bins * bins * C)` features."""
        shape = self.feature_map.shape
        y_weights, x_weights = compute_pooling_weights(self.boxes[indices], shape, self.settings)
        bin_count = y_weights.shape[1]
        pooled = np.zeros((len(indices), bin_count, bin_count, shape[2]), np.float32)
        accumulate_bins(self.feature_map[None, None], y_weights, x_weights, pooled)
        return pooled.reshape(len(indices), bin_count**2 * shape[2])

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return the `(n, k)` dot products with `(k, bins * bins * C)` weights.

        Pooling is linear, so the weights of every bin are applied to the map first, and k channels pooled.
        """
        y_weights, x_weights = self._pooling_weights
        rows, columns, channel_count = self.feature_map.shape
        grid_shape = (y_weights.shape[1], x_weights.shape[1])
        padded_weights = np.pad(weights, ((0, -len(weights) % _SIMD_WIDTH), (0, 0)))
        bin_weights = padded_weights.T.reshape(*grid_shape, channel_count, -1)
        score_maps = self.feature_map.reshape(-1, channel_count) @ bin_weights
        scores = np.zeros((len(self.boxes), 1, 1, len(padded_weights)), np.float32)
        accumulate_bins(score_maps.reshape(*grid_shape, rows, columns, -1), y_weights, x_weights, scores)
        return scores[:, 0, 0, : len(weights)]

    @cached_property
    def _pooling_weights(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_pooling_weights(self.boxes, self.feature_map.shape, self.settings)


def pool_regions(
    feature_map: np.ndarray,
    boxes: np.ndarray,
    width: int,
    height: int,
    projection: PcaProjection,
    settings: PoolSettings,
) -> PooledFeatures:
    """Project an `(H, W, C)` map, and pool `(n, 4)` boxes in pixels of its `width x height` image."""
    map_boxes = scale_boxes_to_map(boxes, feature_map.shape, width, height)
    return PooledFeatures(projection.project(feature_map), map_boxes, settings)
