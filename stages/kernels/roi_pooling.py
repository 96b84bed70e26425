"""The loops of RoI mean pooling. The reference is the matrix product in `RoiEncoder.pool_regions`."""

import numpy as np

from rcnn.stages.kernels.jit import kernel


@kernel(fastmath=True)
def compute_bin_weights(starts: np.ndarray, ends: np.ndarray, edges: np.ndarray, length: int) -> np.ndarray:
    """Return `(regions, bins, length)`: the weight of every map position in every bin, along one axis."""
    weights = np.zeros((len(starts), len(edges) - 1, length), np.float32)
    for region in range(len(starts)):
        extent = max(ends[region] - starts[region], 1e-3)
        for bin_index in range(len(edges) - 1):
            low = starts[region] + edges[bin_index] * extent
            high = starts[region] + edges[bin_index + 1] * extent
            for position in range(int(min(max(low - 0.5, 0), length)), int(min(max(high + 1.5, 0), length))):
                area = _integrate_triangle(high - position - 0.5) - _integrate_triangle(low - position - 0.5)
                weights[region, bin_index, position] = area / (high - low)
    return weights


@kernel(fastmath=True, inline="always")
def _integrate_triangle(end: float) -> float:
    """Integrate the linear interpolation kernel `max(0, 1 - |x|)` up to `end`."""
    end = min(max(end, -1.0), 1.0)
    return 0.5 + end - end * abs(end) / 2


@kernel(fastmath=True)
def accumulate_bins(maps: np.ndarray, y_weights: np.ndarray, x_weights: np.ndarray, out: np.ndarray) -> None:
    """Add the bin means of `(bins, bins, H, W, C)` maps to `(regions, bins, bins, C)` `out`.

    The bin dimensions of either array may have length 1, and are then shared by all bins.
    """
    region_count, bin_count, row_count = y_weights.shape
    for region in range(region_count):
        for j in range(bin_count):
            x_start = 0
            x_stop = x_weights.shape[2]
            while x_start < x_stop and x_weights[region, j, x_start] == 0:
                x_start += 1
            while x_start < x_stop and x_weights[region, j, x_stop - 1] == 0:
                x_stop -= 1
            for i in range(bin_count):
                feature_map = maps[i % len(maps), j % len(maps)]
                total = out[region, i % out.shape[1], j % out.shape[1]]
                for y in range(row_count):
                    if y_weights[region, i, y] != 0:
                        for x in range(x_start, x_stop):
                            weight = y_weights[region, i, y] * x_weights[region, j, x]
                            for channel in range(len(total)):
                                total[channel] += weight * feature_map[y, x, channel]
