"""Anchors: reference boxes of a few fixed shapes, centered on every position of a feature map."""

from collections.abc import Sequence

import numpy as np

# Fitted sizes are these quantiles of the object sizes, and at least `_MIN_SIZE_RATIO` apart.
_SIZE_QUANTILES = (1 / 6, 1 / 2, 5 / 6)
_MIN_SIZE_RATIO = 1.4
# An anchor that always crosses the border is never trained, so none exceeds this fraction of the short side.
_MAX_SIDE_FRACTION = 0.9


def compute_anchor_shapes(sizes: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """Return `(sizes * ratios, 2)` widths and heights. A size is sqrt(area), a ratio is height / width."""
    shapes = [(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios]
    return np.array(shapes, np.float32)


def fit_anchor_sizes(object_sizes: np.ndarray, short_side: float, ratios: Sequence[float]) -> list[float]:
    """Return three ascending sizes for `(n,)` sqrt(area) `object_sizes`, in images with `short_side`."""
    small, medium, large = np.quantile(object_sizes, _SIZE_QUANTILES).tolist()
    max_size = _MAX_SIDE_FRACTION * short_side / compute_anchor_shapes([1], ratios).max().item()
    large = min(max(large, medium * _MIN_SIZE_RATIO), max_size)
    medium = min(medium, large / _MIN_SIZE_RATIO)
    return [min(small, medium / _MIN_SIZE_RATIO), medium, large]


def generate_anchors(shapes: np.ndarray, map_shape: Sequence[int], width: int, height: int) -> np.ndarray:
    """Return the `(H * W * len(shapes), 4)` anchors of an `(H, W, ...)` map over a `width x height` image."""
    rows, columns = map_shape[:2]
    x, y = np.meshgrid((np.arange(columns) + 0.5) * width / columns, (np.arange(rows) + 0.5) * height / rows)
    centers = np.stack([x, y, x, y], axis=-1).astype(np.float32).reshape(-1, 1, 4)
    return (centers + np.hstack([-shapes, shapes]) / 2).reshape(-1, 4)
