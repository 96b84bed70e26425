"""Bilinear resampling of crops in PyTorch. Only the image and the sampling grid are copied to the device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rcnn.stages.common.devices import as_tensor
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD

# A grid coordinate far enough outside [-1, 1] that `grid_sample` returns 0 for any image size.
_OUTSIDE = -5


def compute_sampling_grid(intervals: np.ndarray, size: int, length: int) -> np.ndarray:
    """Return the `(n, size)` `grid_sample` coordinates of `(n, 2)` intervals in `length` pixels."""
    centers = intervals[:, :1] + (np.arange(size) + 0.5) * np.diff(intervals) / size
    is_inside = (centers >= 0) & (centers <= length)
    return np.where(is_inside, 2 * centers.clip(0.5, length - 0.5) / length - 1, _OUTSIDE)


class TensorCrops:
    """Slicing returns normalized float32 `(n, 3, size, size)` crops, in channels-last memory format."""

    def __init__(
        self, levels: Iterable[tuple[np.ndarray, ...]], *, crop_count: int, size: int, device: torch.device
    ) -> None:
        """`levels` holds, per pyramid level, the uint8 image, `(k,)` crop indices and `(k, 4)` windows."""
        self._images: list[Tensor] = []
        self._crop_levels = np.empty(crop_count, np.int64)
        grid = np.empty((2, crop_count, size), np.float32)
        mean, std = as_tensor(IMAGENET_MEAN, device), as_tensor(IMAGENET_STD, device)
        for level, (image, indices, windows) in enumerate(levels):
            self._crop_levels[indices] = level
            for axis, length in enumerate(image.shape[1::-1]):
                grid[axis, indices] = compute_sampling_grid(windows[:, axis::2], size, length)
            normalized = (as_tensor(image, device) / 255 - mean) / std
            self._images.append(normalized.permute(2, 0, 1)[None])
        self._grid = as_tensor(grid, device)

    def __getitem__(self, batch: slice) -> Tensor:
        grid = self._grid[:, batch]
        if len(self._images) == 1:
            return self._sample(0, grid).contiguous().permute(0, 3, 1, 2)
        _, crop_count, size = grid.shape
        crops = grid.new_empty(crop_count, size, size, 3)
        levels = self._crop_levels[batch]
        for level in np.unique(levels).tolist():
            indices = as_tensor(np.flatnonzero(levels == level), grid.device)
            crops[indices] = self._sample(level, grid[:, indices])
        return crops.permute(0, 3, 1, 2)

    def _sample(self, level: int, grid: Tensor) -> Tensor:
        """Return `(n, size, size, 3)`. The crops are stacked vertically, so the image is not repeated."""
        x, y = grid
        points = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
        [stack] = functional.grid_sample(self._images[level], points.flatten(0, 1)[None], align_corners=False)
        return stack.unflatten(1, x.shape).permute(1, 2, 3, 0)
