"""Graph-based segmentation (Felzenszwalb and Huttenlocher, 2004).

Each pixel is connected to its 8 neighbors by edges whose weight is the color distance. In ascending order of
weight, an edge merges its two segments if, for both, its weight is at most the segment's internal difference
(the maximum weight in its spanning tree) plus `scale / size`.
"""

from typing import NamedTuple

import cv2
import numpy as np

from rcnn.stages.kernels.jit import kernel

# Weights are integers in units of 1/64 intensity level, which allows a counting sort.
WEIGHT_SCALE = 64
# Exceeds the distance from black to white, and marks an edge that would leave the image.
_NO_EDGE = 442 * WEIGHT_SCALE
# The (dy, dx) offsets of four neighbors. The other four are covered by symmetry.
_DIRECTIONS = ((0, 1), (1, -1), (1, 0), (1, 1))


class PixelGraph(NamedTuple):
    """An image's edges by ascending weight, with ties in raster order. All scales share one graph."""

    shape: tuple[int, int]
    edges: np.ndarray  # 4 * pixel + direction
    weight_starts: np.ndarray  # the edges of weight w are edges[weight_starts[w] : weight_starts[w + 1]]


def build_pixel_graph(channels: np.ndarray, *, sigma: float) -> PixelGraph:
    """Return the graph of float32 `(3, H, W)` channels in [0, 255], blurred by `sigma` pixels."""
    blurred = np.empty_like(channels)
    for channel, output in zip(channels, blurred, strict=True):
        cv2.GaussianBlur(channel, (0, 0), sigma, dst=output, borderType=cv2.BORDER_REPLICATE)
    _, height, width = channels.shape
    weights = np.full((len(_DIRECTIONS), height, width), _NO_EDGE, np.uint16)
    for (dy, dx), output in zip(_DIRECTIONS, weights, strict=True):
        _compute_edge_weights(blurred, dy, dx, output)
    edges = np.empty(weights.size, np.uint32)
    weight_starts = np.zeros(_NO_EDGE + 3, np.uint32)
    _sort_edges(weights.reshape(len(_DIRECTIONS), -1), edges, weight_starts)
    return PixelGraph((height, width), edges, weight_starts)


def segment_graph(graph: PixelGraph, *, scale: int, min_size: int) -> np.ndarray:
    """Return `(H, W)` segment indices, from 0 in raster order.

    A larger `scale` gives larger segments. Segments below `min_size` pixels are merged into a neighbor.
    """
    height, width = graph.shape
    offsets = np.array([dy * width + dx for dy, dx in _DIRECTIONS])
    parents = np.arange(height * width, dtype=np.uint32)
    sizes = np.ones_like(parents)
    rejected_edges = np.empty_like(graph.edges)
    scale *= WEIGHT_SCALE
    thresholds = np.full(len(parents), min(scale, _NO_EDGE), np.uint16)
    count = _merge_similar_segments(graph, offsets, scale, parents, sizes, thresholds, rejected_edges)
    _merge_small_segments(rejected_edges[:count], offsets, parents, sizes, min_size)
    _relabel_segments(parents)
    return parents.reshape(height, width)


@kernel
def _compute_edge_weights(channels: np.ndarray, dy: int, dx: int, weights: np.ndarray) -> None:
    _, height, width = channels.shape
    start = max(0, -dx)
    stop = width - max(0, dx)
    for y in range(height - dy):
        for column in range(stop - start):
            # Unsigned indices avoid the wraparound check, which keeps this loop vectorized.
            x = np.uint64(column + start)
            neighbor_x = np.uint64(column + start + dx)
            squared_distance = np.float32(0)
            for channel in range(3):
                difference = channels[channel, y, x] - channels[channel, y + dy, neighbor_x]
                squared_distance += difference * difference
            weights[y, x] = np.int32(np.sqrt(squared_distance) * np.float32(WEIGHT_SCALE) + np.float32(0.5))


@kernel
def _sort_edges(weights: np.ndarray, edges: np.ndarray, starts: np.ndarray) -> None:
    """Counting sort. Counts are offset by two, so that `starts[w]` ends as the first index of weight w."""
    for pixel in range(weights.shape[1]):
        for direction in range(4):
            starts[weights[direction, pixel] + 2] += 1
    for weight in range(1, len(starts)):
        starts[weight] += starts[weight - 1]
    cursors = starts[1:]
    for pixel in range(weights.shape[1]):
        for direction in range(4):
            weight = weights[direction, pixel]
            edges[cursors[weight]] = 4 * pixel + direction
            cursors[weight] += 1


@kernel
def _find_root(parents: np.ndarray, pixel: np.uint32) -> np.uint32:
    """Return the union-find root, a segment's first pixel in raster order, with path compression."""
    root = parents[parents[pixel]]
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    parents[pixel] = root
    return root


@kernel
def _merge_similar_segments(
    graph: PixelGraph,
    offsets: np.ndarray,
    scale: int,
    parents: np.ndarray,
    sizes: np.ndarray,
    thresholds: np.ndarray,
    rejected_edges: np.ndarray,
) -> int:
    """Run Kruskal's algorithm with per-segment thresholds. Fill `rejected_edges`, and return their count."""
    _, edges, weight_starts = graph
    count = 0
    for weight in range(_NO_EDGE):
        for index in range(weight_starts[weight], weight_starts[weight + 1]):
            edge = edges[index]
            root1 = _find_root(parents, np.uint32(edge >> 2))
            root2 = _find_root(parents, np.uint32((edge >> 2) + offsets[edge & 3]))
            if root1 == root2:
                continue
            if weight <= min(thresholds[root1], thresholds[root2]):
                root = min(root1, root2)
                parents[max(root1, root2)] = root
                sizes[root] = sizes[root1] + sizes[root2]
                thresholds[root] = min(weight + np.int64(scale / sizes[root]), _NO_EDGE)
            else:
                rejected_edges[count] = edge
                count += 1
    return count


@kernel
def _merge_small_segments(
    rejected_edges: np.ndarray, offsets: np.ndarray, parents: np.ndarray, sizes: np.ndarray, min_size: int
) -> None:
    """Merge each segment below `min_size` with the neighbor across its minimum-weight edge."""
    for edge in rejected_edges:
        root1 = _find_root(parents, np.uint32(edge >> 2))
        root2 = _find_root(parents, np.uint32((edge >> 2) + offsets[edge & 3]))
        if root1 != root2 and min(sizes[root1], sizes[root2]) < min_size:
            root = min(root1, root2)
            parents[max(root1, root2)] = root
            sizes[root] = sizes[root1] + sizes[root2]


@kernel
def _relabel_segments(parents: np.ndarray) -> None:
    """Replace parents by segment indices in place. A parent precedes its child, so it is relabeled first."""
    count = 0
    for pixel in range(len(parents)):
        if parents[pixel] == pixel:
            parents[pixel] = count
            count += 1
        else:
            parents[pixel] = parents[parents[pixel]]
