"""Segment descriptors: a color histogram, and a texture histogram of Gaussian derivatives."""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from rcnn.stages.kernels.jit import kernel

TEXTURE_SIGMA = 0.8
# The derivative at the center of the last bin, in intensity levels per pixel. The paper gives no value. Its
# code uses three times this one, which leaves the upper bins nearly empty.
MAX_DERIVATIVE = 0.43 * 255 / 3


class PixelBins(NamedTuple):
    """The bin indices of every pixel, which all segmentations of an image share."""

    color: np.ndarray  # (3 channels, pixels)
    derivative: np.ndarray  # (3 channels x 4 axes, pixels), from the most negative to the most positive
    color_bins: int
    texture_bins: int


def bin_pixels(channels: np.ndarray, *, color_bins: int, texture_bins: int) -> PixelBins:
    """Return the bin indices of float32 `(3, H, W)` channels in [0, 255]."""
    offsets = np.arange(-3, 4)
    gaussian = np.exp(-0.5 * (offsets / TEXTURE_SIGMA) ** 2)
    blur_filter = gaussian / gaussian.sum()
    derivative_filter = offsets * gaussian / (offsets**2 * gaussian).sum()
    derivative = np.empty((3, 4, channels[0].size), np.uint16)
    apply_filters = partial(cv2.sepFilter2D, borderType=cv2.BORDER_REPLICATE)
    for channel, output in zip(channels, derivative, strict=True):
        gradient_x = apply_filters(channel, -1, derivative_filter, blur_filter)
        gradient_y = apply_filters(channel, -1, blur_filter, derivative_filter)
        _bin_derivatives(gradient_x.ravel(), gradient_y.ravel(), texture_bins, output)
    color = (channels * np.float32(color_bins / 256)).astype(np.uint16)
    return PixelBins(color.reshape(3, -1), derivative.reshape(12, -1), color_bins, texture_bins)


def compute_histograms(segment_map: np.ndarray, bins: PixelBins) -> tuple[np.ndarray, np.ndarray]:
    """Return the L1-normalized `(n, 3 * bins)` color and `(n, 3 * 8 * bins)` texture histograms."""
    count = int(segment_map.max()) + 1
    zero_bin = bins.texture_bins - 1
    color = np.zeros((count, 3, bins.color_bins), np.int32)
    derivative = np.zeros((count, 12, 2 * zero_bin + 1), np.int32)
    _accumulate_counts(segment_map.ravel(), bins.color, bins.derivative, color, derivative)
    # An axis gives two opposite orientations. A negative derivative counts as a zero response.
    texture = np.stack([derivative[..., zero_bin:], derivative[..., zero_bin::-1]], axis=2)
    texture[..., 0] = derivative.sum(axis=2)[..., None] - texture[..., 1:].sum(axis=3)
    return _normalize_rows(color), _normalize_rows(texture)


def _normalize_rows(counts: np.ndarray) -> np.ndarray:
    rows = counts.reshape(len(counts), -1).astype(np.float32)
    return rows / rows.sum(axis=1, keepdims=True)


@kernel
def _bin_derivatives(gradient_x: np.ndarray, gradient_y: np.ndarray, bins: int, output: np.ndarray) -> None:
    """Bin four axes. Gaussian derivatives are steerable, so the diagonals are combinations of x and y."""
    sqrt_half = np.float32(0.5**0.5)
    zero_bin = np.float32(bins - 1)
    gain = np.float32(zero_bin / MAX_DERIVATIVE)
    offset = np.float32(zero_bin + 0.5)
    for pixel in range(len(gradient_x)):
        x, y = gradient_x[pixel] * gain, gradient_y[pixel] * gain
        responses = (x, (x + y) * sqrt_half, y, (y - x) * sqrt_half)
        for axis in range(4):
            output[axis, pixel] = np.int32(min(max(responses[axis], -zero_bin), zero_bin) + offset)


@kernel
def _accumulate_counts(
    segments: np.ndarray,
    color: np.ndarray,
    derivative: np.ndarray,
    color_counts: np.ndarray,
    derivative_counts: np.ndarray,
) -> None:
    for pixel in range(len(segments)):
        segment = segments[pixel]
        for channel in range(3):
            color_counts[segment, channel, color[channel, pixel]] += 1
        for axis in range(12):
            derivative_counts[segment, axis, derivative[axis, pixel]] += 1
