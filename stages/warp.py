"""Warping: resize every region, with some context, to the square input of the network.

1. Enlarge the box about its center, so that `warp.context` pixels of the crop surround it.
2. Sample that window bilinearly on a `warp.size` x `warp.size` grid, whatever its aspect ratio.
3. Normalize with the ImageNet statistics. Samples outside the image are 0, which is the mean color.

The paper samples without antialiasing, from images of at most 500 px. A larger box is sampled from a
downscaled level of an image pyramid, so that it aliases no more than the paper's.
"""

import threading
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.settings import WarpSettings
from rcnn.stages.kernels.warp import resample_crop

if TYPE_CHECKING:
    import torch

    from rcnn.stages.ops.tensor_crops import TensorCrops

MAX_BOX_SIDE = 500
_MAX_SIDE_PER_LEVEL = MAX_BOX_SIDE * 2.0 ** np.arange(32)
_PIXEL_GAIN = 1 / (255 * IMAGENET_STD)
_PIXEL_OFFSET = -IMAGENET_MEAN / IMAGENET_STD


class ImagePyramid:
    """A uint8 `(H, W, 3)` RGB image and its downscaled copies, which are created on demand. Thread-safe."""

    def __init__(self, image: np.ndarray) -> None:
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise RcnnError(f"image must be uint8 RGB (height, width, 3), got {image.dtype} {image.shape}.")
        self.image = np.ascontiguousarray(image)
        self._levels = {image.shape[1::-1]: self.image}
        self._lock = threading.Lock()

    def get_level(self, x_level: int, y_level: int) -> np.ndarray:
        """Return the image with its width halved `x_level` times and its height `y_level` times."""
        height, width = self.image.shape[:2]
        size = (-(-width // 2**x_level), -(-height // 2**y_level))
        with self._lock:
            if size not in self._levels:
                self._levels[size] = cv2.resize(self.image, size, interpolation=cv2.INTER_AREA)
            return self._levels[size]


def compute_crop_windows(
    pyramid: ImagePyramid, boxes: np.ndarray, settings: WarpSettings, *, mirrored: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Add context to `(n, 4)` boxes, and group them by the first level where no side exceeds `MAX_BOX_SIDE`.

    Yields the level's image, the `(k,)` indices of its boxes, and their `(k, 4)` windows in its pixels.
    A mirrored window has `x1 > x2`.
    """
    inner_size = settings.size - 2 * settings.context
    if inner_size < 1:
        raise RcnnError(f"warp.context must be less than half of warp.size, which is {settings.size}.")
    corners = boxes.astype(np.float64).reshape(-1, 2, 2)
    sides = corners[:, 1] - corners[:, 0]
    margins = settings.context / inner_size * sides
    windows = corners + margins[:, None] * [[-1], [1]]
    if mirrored:
        windows[:, :, 0] = windows[:, ::-1, 0]
    box_levels = _MAX_SIDE_PER_LEVEL.searchsorted(sides)
    for level in sorted(set(map(tuple, box_levels.tolist()))):
        image = pyramid.get_level(*level)
        indices = np.flatnonzero((box_levels == level).all(axis=1))
        scales = np.divide(image.shape[1::-1], pyramid.image.shape[1::-1])
        yield image, indices, (windows[indices] * scales).reshape(-1, 4)


def warp_regions(
    image: np.ndarray | ImagePyramid, boxes: np.ndarray, settings: WarpSettings, *, mirrored: bool = False
) -> np.ndarray:
    """Return the normalized float32 `(n, size, size, 3)` crops of `(n, 4)` boxes in pixels of `image`."""
    pyramid = image if isinstance(image, ImagePyramid) else ImagePyramid(image)
    crops = np.empty((len(boxes), settings.size, settings.size, 3), np.float32)
    for source, indices, windows in compute_crop_windows(pyramid, boxes, settings, mirrored=mirrored):
        for index, window in zip(indices.tolist(), windows, strict=True):
            resample_crop(source, window, _PIXEL_GAIN, _PIXEL_OFFSET, crops[index])
    return crops


@dataclass(frozen=True)
class LazyCrops:
    """`warp_regions` of a slice at a time, so that the crops reach the network from the CPU cache."""

    pyramid: ImagePyramid
    boxes: np.ndarray
    settings: WarpSettings
    _: KW_ONLY
    mirrored: bool = False

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, batch: slice) -> np.ndarray:
        return warp_regions(self.pyramid, self.boxes[batch], self.settings, mirrored=self.mirrored)

    def to_device(self, device: "torch.device") -> "TensorCrops":
        """Return the same crops, resampled by PyTorch on `device`."""
        from rcnn.stages.ops.tensor_crops import TensorCrops

        levels = compute_crop_windows(self.pyramid, self.boxes, self.settings, mirrored=self.mirrored)
        return TensorCrops(levels, crop_count=len(self), size=self.settings.size, device=device)
