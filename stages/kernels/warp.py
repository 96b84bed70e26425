"""Bilinear resampling of a crop on the CPU. The reference is `grid_sample`, in `ops/tensor_crops.py`."""

import numpy as np

from rcnn.stages.kernels.jit import kernel


@kernel
def _compute_taps(start: float, end: float, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(size, 2)` pixel indices and weights along one axis. Weights are 0 outside the image."""
    indices = np.zeros((size, 2), np.uint32)
    weights = np.zeros((size, 2), np.float32)
    for sample in range(size):
        center = start + (sample + 0.5) * (end - start) / size
        if 0 <= center <= length:
            position = max(center - 0.5, 0.0)
            index = int(position)
            indices[sample, 0], indices[sample, 1] = index, min(index + 1, length - 1)
            weights[sample, 0], weights[sample, 1] = 1 - (position - index), position - index
    return indices, weights


@kernel(fastmath={"contract"})
def resample_crop(
    image: np.ndarray, window: np.ndarray, gain: np.ndarray, offset: np.ndarray, crop: np.ndarray
) -> None:
    """Fill the `(size, size, 3)` `crop` with `window` of the uint8 `image`, times `gain` plus `offset`.

    `window` is `[x1, y1, x2, y2]`, and `gain` and `offset` are `(3,)`. Samples outside the image are 0.
    Every source row is resampled horizontally once, and pairs of those are blended into the crop's rows.
    """
    size = len(crop)
    columns, column_weights = _compute_taps(window[0], window[2], size, image.shape[1])
    rows, row_weights = _compute_taps(window[1], window[3], size, image.shape[0])
    row_gain = np.empty(3 * size, np.float32)
    row_offset = np.empty(3 * size, np.float32)
    for x in range(size):
        is_inside = column_weights[x, 0] + column_weights[x, 1] > 0
        for channel in range(3):
            row_gain[3 * x + channel] = gain[channel]
            row_offset[3 * x + channel] = offset[channel] * is_inside

    # Unsigned indices spare numba's check for negative ones.
    starts = (3 * columns).astype(np.uint32)
    span_start, span_stop = np.uint64(starts.min()), np.uint64(starts.max() + 3)
    image_rows = image.reshape(len(image), -1)
    crop_rows = crop.reshape(size, -1)
    pixels = np.empty(3 * image.shape[1], np.float32)

    # Adjacent rows differ in parity, so a cache of two slots holds both rows of a pair.
    cache = np.zeros((2, size, 3), np.float32)
    flat_cache = cache.reshape(2, -1)
    cached_rows = np.full(2, -1)
    for y in range(size):
        upper_weight, lower_weight = row_weights[y, 0], row_weights[y, 1]
        if upper_weight + lower_weight == 0:
            crop_rows[y] = 0
            continue
        for tap in range(2):
            row = rows[y, tap]
            slot = row % 2
            if cached_rows[slot] != row:
                cached_rows[slot] = row
                for i in range(span_start, span_stop):
                    pixels[i] = image_rows[row, i]
                for x in range(size):
                    left, right = starts[x, 0], starts[x, 1]
                    left_weight, right_weight = column_weights[x, 0], column_weights[x, 1]
                    for channel in range(3):
                        shift = np.uint32(channel)
                        cache[slot, x, channel] = (
                            left_weight * pixels[left + shift] + right_weight * pixels[right + shift]
                        )
        upper, lower = rows[y, 0] % 2, rows[y, 1] % 2
        for i in range(3 * size):
            value = upper_weight * flat_cache[upper, i] + lower_weight * flat_cache[lower, i]
            crop_rows[y, i] = value * row_gain[i] + row_offset[i]
