"""Parity of the selective search kernels with literal reference implementations of the papers."""

from fractions import Fraction
from itertools import combinations

import cv2
import numpy as np
import pytest
from scipy import ndimage

from rcnn.stages.kernels.grouping import build_hierarchy, measure_segments
from rcnn.stages.kernels.histograms import bin_pixels, compute_histograms
from rcnn.stages.kernels.segmentation import WEIGHT_SCALE, build_pixel_graph, segment_graph

SHAPES = [(1, 1), (1, 40), (40, 1), (2, 25), (17, 23), (24, 15)]


def generate_channels(shape, seed):
    """Return three channels of noisy patches."""
    rng = np.random.default_rng(seed)
    patches = rng.integers(0, 230, (3, 12, 12)).repeat(4, axis=1).repeat(5, axis=2)
    return (patches[:, : shape[0], : shape[1]] + rng.integers(0, 25, (3, *shape))).astype(np.float32)


def segment_reference(channels, sigma, scale, min_size):
    blurred = np.dstack(
        [cv2.GaussianBlur(channel, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE) for channel in channels]
    )
    pixels = list(np.ndindex(channels.shape[1:]))
    edges = sorted(
        (
            Fraction(int(np.sqrt(sum((blurred[a] - blurred[b]) ** 2)) * WEIGHT_SCALE + 0.5), WEIGHT_SCALE),
            a,
            b,
        )
        for a, b in combinations(pixels, 2)
        if abs(a[0] - b[0]) <= 1 and abs(a[1] - b[1]) <= 1
    )
    members = {pixel: frozenset([pixel]) for pixel in pixels}
    internal_differences = dict.fromkeys(members.values(), 0)

    def merge(a, b):
        merged = members[a] | members[b]
        members.update(dict.fromkeys(merged, merged))
        return merged

    for weight, a, b in edges:
        parts = members[a], members[b]
        if b not in members[a] and all(
            weight <= internal_differences[p] + Fraction(scale, len(p)) for p in parts
        ):
            internal_differences[merge(a, b)] = weight
    for _, a, b in edges:
        if min(len(members[a]), len(members[b])) < min_size:
            merge(a, b)
    indices = {}
    return np.reshape([indices.setdefault(members[p], len(indices)) for p in pixels], channels.shape[1:])


def compute_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def group_reference(segments, histograms):
    """Represent regions as masks, and recompute every similarity from their pixels."""
    masks = [segments == index for index in range(segments.max() + 1)]
    active = list(range(len(masks)))
    by_pixel = histograms[segments].astype(np.float64)

    def compute_similarity(pair):
        region1, region2 = (masks[region] for region in pair)
        x1, y1, x2, y2 = compute_bounding_box(region1 | region2)
        size = region1.sum() + region2.sum()
        intersection = np.minimum(by_pixel[region1].mean(axis=0), by_pixel[region2].mean(axis=0)).sum()
        return (
            intersection + (1 - size / segments.size) + (1 - ((x2 - x1) * (y2 - y1) - size) / segments.size)
        )

    while len(active) > 1:
        dilated = {region: ndimage.binary_dilation(masks[region]) for region in active}
        region1, region2 = max(
            ((a, b) for a, b in combinations(active, 2) if masks[b][dilated[a]].any()), key=compute_similarity
        )
        active = [region for region in active if region not in (region1, region2)] + [len(masks)]
        masks.append(masks[region1] | masks[region2])
    return [compute_bounding_box(mask) for mask in masks]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("scale", "min_size"), [(5, 1), (50, 4), (300, 20), (10**7, 1)])
def test_segment_graph_matches_reference(shape, scale, min_size):
    channels = generate_channels(shape, seed=scale)
    segment_map = segment_graph(build_pixel_graph(channels, sigma=0.8), scale=scale, min_size=min_size)
    np.testing.assert_array_equal(segment_map, segment_reference(channels, 0.8, scale, min_size))


def test_build_pixel_graph_keeps_maximum_weight_edge():
    channels = np.tile(np.float32([0, 255]), (3, 1, 1))
    graph = build_pixel_graph(channels, sigma=0.01)
    assert segment_graph(graph, scale=441, min_size=1).tolist() == [[0, 1]]
    assert segment_graph(graph, scale=442, min_size=1).tolist() == [[0, 0]]


@pytest.mark.parametrize("shape", SHAPES)
def test_measure_segments_matches_masks(shape):
    _, segments = np.unique(np.random.default_rng(0).integers(0, 30, shape), return_inverse=True)
    masks = [segments == index for index in range(segments.max() + 1)]
    measured = measure_segments(segments.astype(np.uint32))
    assert measured.sizes.tolist() == [mask.sum() for mask in masks]
    assert measured.boxes.tolist() == [compute_bounding_box(mask) for mask in masks]
    pairs = combinations(range(len(masks)), 2)
    adjacent_pairs = [[a, b] for a, b in pairs if masks[b][ndimage.binary_dilation(masks[a])].any()]
    assert measured.neighbors.tolist() == adjacent_pairs


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_build_hierarchy_matches_reference(shape, seed):
    segments = segment_graph(
        build_pixel_graph(generate_channels(shape, seed), sigma=0.5), scale=30, min_size=5
    )
    histograms = np.random.default_rng(seed).dirichlet(np.ones(37), segments.max() + 1).astype(np.float32)
    assert build_hierarchy(measure_segments(segments), histograms).tolist() == group_reference(
        segments, histograms
    )


@pytest.mark.parametrize(("color_bins", "texture_bins"), [(25, 10), (1, 1), (256, 256)])
def test_compute_histograms_matches_numpy_and_scipy(color_bins, texture_bins):
    channels = generate_channels((40, 50), seed=1)
    segments = (np.arange(2000, dtype=np.uint32) // 700).reshape(40, 50)
    color, texture = compute_histograms(
        segments, bin_pixels(channels, color_bins=color_bins, texture_bins=texture_bins)
    )
    gradient_x, gradient_y = (
        ndimage.gaussian_filter(channels, 0.8, order=order, axes=(1, 2), mode="nearest")
        for order in [(0, 1), (1, 0)]
    )
    angles = np.radians([0, 180, 45, 225, 90, 270, 135, 315])
    responses = np.stack(
        [np.cos(angle) * gradient_x + np.sin(angle) * gradient_y for angle in angles], axis=1
    )
    levels = np.rint(np.clip(3 * responses / 255 / 0.43, 0, 1) * (texture_bins - 1)).astype(int)
    for index in range(3):
        inside = segments == index
        counts = np.ravel([np.histogram(values, color_bins, (0, 256))[0] for values in channels[:, inside]])
        np.testing.assert_allclose(color[index], counts / counts.sum(), rtol=1e-6)
        counts = np.ravel(
            [np.bincount(row, minlength=texture_bins) for row in levels[..., inside].reshape(24, -1)]
        )
        # SciPy scales its derivative a little differently, which moves a few pixels to the next bin.
        assert np.minimum(texture[index], counts / counts.sum()).sum() == pytest.approx(1, abs=0.01)
