"""Hierarchical grouping: the two most similar adjacent regions merge, until one region covers the image."""

import heapq
from typing import NamedTuple

import numpy as np

from rcnn.stages.kernels.jit import kernel


class Segments(NamedTuple):
    """The geometry and adjacency of `n` segments."""

    sizes: np.ndarray  # (n,) in pixels
    boxes: np.ndarray  # (n, 4)
    neighbors: np.ndarray  # (pairs, 2) 4-connected segments, with the lower index first


def measure_segments(segment_map: np.ndarray) -> Segments:
    """Measure an `(H, W)` map of segment indices, which are consecutive from 0."""
    count = int(segment_map.max()) + 1
    sizes = np.zeros(count, np.int64)
    boxes = np.tile([segment_map.size, segment_map.size, 0, 0], (count, 1))
    pair_keys = np.empty(2 * segment_map.size, np.int64)
    pair_keys = np.sort(pair_keys[: _scan_segments(segment_map, sizes, boxes, pair_keys)])
    pair_keys = pair_keys[np.diff(pair_keys, prepend=-1) != 0]
    return Segments(sizes, boxes, np.column_stack(np.divmod(pair_keys, count)))


def build_hierarchy(segments: Segments, histograms: np.ndarray) -> np.ndarray:
    """Return the `(2n - 1, 4)` boxes of all regions: the `n` segments, then the merged regions in order.

    `histograms` are float32 `(n, bins)`. Concatenating several histograms adds their similarities.
    Ties go to the pair with the lowest region index.
    """
    # Append n - 1 rows, which the merges overwrite.
    sizes, boxes, histograms = (
        np.concatenate([rows, rows[1:]]) for rows in (segments.sizes, segments.boxes, histograms)
    )
    _merge_greedily(segments.neighbors, sizes, boxes, histograms, segments.sizes.sum())
    return boxes


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def _compute_similarity(
    region1: int, region2: int, sizes: np.ndarray, boxes: np.ndarray, histograms: np.ndarray, image_size: int
) -> float:
    """Return the sum of the histogram intersection, the size similarity and the fill similarity."""
    intersection = np.float32(0)
    for column in range(histograms.shape[1]):
        intersection += min(histograms[region1, column], histograms[region2, column])
    width = max(boxes[region1, 2], boxes[region2, 2]) - min(boxes[region1, 0], boxes[region2, 0])
    height = max(boxes[region1, 3], boxes[region2, 3]) - min(boxes[region1, 1], boxes[region2, 1])
    size = sizes[region1] + sizes[region2]
    size_similarity = 1 - size / image_size
    fill_similarity = 1 - (width * height - size) / image_size
    return intersection + size_similarity + fill_similarity


@kernel
def _merge_pair(
    region1: int, region2: int, parent: int, sizes: np.ndarray, boxes: np.ndarray, histograms: np.ndarray
) -> None:
    sizes[parent] = sizes[region1] + sizes[region2]
    for axis in range(2):
        boxes[parent, axis] = min(boxes[region1, axis], boxes[region2, axis])
        boxes[parent, axis + 2] = max(boxes[region1, axis + 2], boxes[region2, axis + 2])
    weight1 = np.float32(sizes[region1] / sizes[parent])
    weight2 = np.float32(sizes[region2] / sizes[parent])
    for column in range(histograms.shape[1]):
        share1 = weight1 * histograms[region1, column]
        histograms[parent, column] = share1 + weight2 * histograms[region2, column]


@kernel
def _merge_greedily(
    neighbors: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, histograms: np.ndarray, image_size: int
) -> None:
    # Adjacency lists are linked lists. Links 2p and 2p + 1 are the two ends of pair p, and
    # `owners[link]` is the region at that end, or -1 once the pair is removed.
    owners = neighbors.copy().reshape(-1)
    first_link = np.full(len(sizes), -1)
    next_link = np.full(len(owners), -1)
    for link in range(len(owners)):
        next_link[link] = first_link[owners[link]]
        first_link[owners[link]] = link
    # A priority queue by descending similarity. Pairs with an already merged region are skipped when popped.
    queue = [
        (-_compute_similarity(region1, region2, sizes, boxes, histograms, image_size), region1, region2)
        for region1, region2 in neighbors
    ]
    heapq.heapify(queue)
    is_merged = np.full(len(sizes), 0)
    linked_to = np.full(len(sizes), -1)
    for parent in range((len(sizes) + 1) // 2, len(sizes)):
        _, region1, region2 = heapq.heappop(queue)
        while is_merged[region1] or is_merged[region2]:
            _, region1, region2 = heapq.heappop(queue)
        is_merged[region1] = is_merged[region2] = 1
        _merge_pair(region1, region2, parent, sizes, boxes, histograms)
        # The new region inherits its children's links, one per neighbor.
        for child in (region1, region2):
            pending_link = first_link[child]
            while pending_link >= 0:
                link = pending_link
                pending_link = next_link[link]
                neighbor = owners[link ^ 1]
                if neighbor < 0 or is_merged[neighbor] or linked_to[neighbor] == parent:
                    owners[link] = -1
                    continue
                owners[link] = linked_to[neighbor] = parent
                next_link[link] = first_link[parent]
                first_link[parent] = link
                similarity = _compute_similarity(neighbor, parent, sizes, boxes, histograms, image_size)
                heapq.heappush(queue, (-similarity, neighbor, parent))


@kernel
def _scan_segments(
    segment_map: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, pair_keys: np.ndarray
) -> int:
    """Fill `sizes`, `boxes` and `pair_keys` (`a * n + b` for adjacent a < b), and return the key count."""
    height, width = segment_map.shape
    count = 0
    for y in range(height):
        start = 0
        for x in range(width):
            current = segment_map[y, x]
            above = segment_map[max(y - 1, 0), x]
            if above != current and (x == start or above != segment_map[y - 1, x - 1]):
                pair_keys[count] = min(current, above) * len(sizes) + max(current, above)
                count += 1
            if x + 1 < width:
                right = segment_map[y, x + 1]
                if right == current:
                    continue
                pair_keys[count] = min(current, right) * len(sizes) + max(current, right)
                count += 1
            sizes[current] += x + 1 - start
            boxes[current, 0] = min(boxes[current, 0], start)
            boxes[current, 1] = min(boxes[current, 1], y)
            boxes[current, 2] = max(boxes[current, 2], x + 1)
            boxes[current, 3] = y + 1
            start = x + 1
    return count
