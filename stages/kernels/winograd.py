"""Winograd convolution: transform the input into tiles, multiply by the filters per point, transform back.

Images are `(n, size, size, channels)`. Tiles are `(tiles, points, channels)`, where `points` is the square
of the transformed tile's side. All arrays are contiguous float32, with channels in multiples of `simd.LANES`.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from rcnn.stages.kernels.cook_toom import compute_winograd_matrices
from rcnn.stages.kernels.jit import kernel
from rcnn.stages.kernels.simd import BLOCK_COLUMNS, BLOCK_ROWS, compile_matrix_products, multiply_block

# The interpolation points of F(7, 3) and F(7, 5) by kernel size, which minimize the rounding error.
_POINTS = {
    3: (0.25, -0.25, 0.625, -0.625, 1.25, -1.25, 2, -2),
    5: (0.25, -0.25, 0.5, -0.5, 1, -1, 1.5, -1.5, 2.5, -2.5),
}


class Transform(NamedTuple):
    """A compiled `(output_size, input_size)` matrix, which is applied along both axes of a tile."""

    matrix_index: int
    output_size: int
    input_size: int


class Scheme(NamedTuple):
    """The transforms of F(tile_size, kernel_size). The transposed ones backpropagate gradients."""

    input: Transform
    filter: Transform
    output: Transform
    filter_transposed: Transform
    output_transposed: Transform

    @property
    def tile_size(self) -> int:
        """The side of an output tile."""
        return self.output.output_size

    @property
    def point_count(self) -> int:
        """The number of values per channel in a transformed tile."""
        return self.input.output_size**2

    def round_to_tiles(self, size: int) -> int:
        """Return the smallest multiple of `tile_size` that is at least `size`."""
        return size + -size % self.tile_size


def _create_schemes() -> tuple[dict[int, Scheme], list[np.ndarray]]:
    schemes = {}
    all_matrices: list[np.ndarray] = []
    for kernel_size, points in _POINTS.items():
        input_matrix, filter_matrix, output_matrix = compute_winograd_matrices(kernel_size, points)
        matrices = (input_matrix, filter_matrix, output_matrix, filter_matrix.T, output_matrix.T)
        indexed_matrices = enumerate(matrices, len(all_matrices))
        schemes[kernel_size] = Scheme(*(Transform(i, *matrix.shape) for i, matrix in indexed_matrices))
        all_matrices += matrices
    return schemes, all_matrices


SCHEMES, _MATRICES = _create_schemes()
_apply_matrix = compile_matrix_products(_MATRICES)


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, so that no vector load crosses two."""
    memory = np.zeros(math.prod(shape) + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + math.prod(shape)].reshape(shape)


class ScratchBuffers(threading.local):
    """Reusable float32 arrays per thread, since newly allocated memory costs a page fault per 4 kB."""

    def __init__(self) -> None:
        self._arrays: dict[object, np.ndarray] = {}

    def get(self, key: object, *shape: int) -> np.ndarray:
        """Return an array of `shape`: zeros at first, and later the last content under `key`."""
        size = math.prod(shape)
        if key not in self._arrays or self._arrays[key].size < size:
            self._arrays[key] = _allocate_aligned(size)
        return self._arrays[key][:size].reshape(shape)


def convolve_padded(
    scheme: Scheme,
    padded: np.ndarray,
    panels: np.ndarray,
    buffers: ScratchBuffers,
    *,
    tiles: np.ndarray | None = None,
) -> np.ndarray:
    """Convolve images that are padded to whole tiles with `pack_filters` `panels`, into the buffer "tiles".

    `tiles`, if given, receives the transformed input.
    """
    count, padded_size, _, in_channels = padded.shape
    out_channels = panels.shape[2] // in_channels
    size = padded_size - scheme.filter.input_size + 1
    tile_count = count * (size // scheme.tile_size) ** 2
    if tiles is None:
        tiles = buffers.get("tiles", tile_count, scheme.point_count, in_channels)
    products = buffers.get("products", tile_count, scheme.point_count, out_channels)
    outputs = buffers.get("tiles", count, size, size, out_channels)
    transform_to_tiles(scheme.input, padded, scheme.tile_size, tiles)
    _multiply_tiles(tiles, panels, products)
    transform_from_tiles(scheme.output, products, outputs)
    return outputs


@kernel
def transform_to_tiles(transform: Transform, images: np.ndarray, stride: int, tiles: np.ndarray) -> None:
    """Fill `tiles` with the transformed windows of `images` that start every `stride` pixels."""
    matrix, tile_side, window_side = transform
    count, size, _, channels = images.shape
    tiles_per_side = (size - window_side) // stride + 1
    row_length = size * channels
    strip = np.empty(tile_side * row_length, np.float32)
    tile = 0
    for image in range(count):
        for tile_row in range(tiles_per_side):
            source = (image * size + tile_row * stride) * row_length
            _apply_matrix(matrix, images, source, row_length, strip, 0, row_length, row_length)
            for tile_column in range(tiles_per_side):
                for row in range(tile_side):
                    source = row * row_length + tile_column * stride * channels
                    target = (tile * tile_side + row) * tile_side * channels
                    _apply_matrix(matrix, strip, source, channels, tiles, target, channels, channels)
                tile += 1


@kernel
def transform_from_tiles(transform: Transform, tiles: np.ndarray, images: np.ndarray) -> None:
    """Fill `images` with the transformed `tiles`, in row-major order and without overlap."""
    matrix, window_side, tile_side = transform
    count, size, _, channels = images.shape
    tiles_per_side = size // window_side
    row_length = size * channels
    strip = np.empty(tile_side * row_length, np.float32)
    tile = 0
    for image in range(count):
        for tile_row in range(tiles_per_side):
            for tile_column in range(tiles_per_side):
                for row in range(tile_side):
                    source = (tile * tile_side + row) * tile_side * channels
                    target = row * row_length + tile_column * window_side * channels
                    _apply_matrix(matrix, tiles, source, channels, strip, target, channels, channels)
                tile += 1
            target = (image * size + tile_row * window_side) * row_length
            _apply_matrix(matrix, strip, 0, row_length, images, target, row_length, row_length)


@kernel
def _multiply_tiles(tiles: np.ndarray, panels: np.ndarray, products: np.ndarray) -> None:
    """Fill `products` with one matrix product per point: `tiles` times the `pack_filters` `panels`."""
    tile_count, point_count, in_channels = tiles.shape
    out_channels = products.shape[2]
    panel_size = in_channels * BLOCK_COLUMNS
    for point in range(point_count):
        for column in range(0, out_channels, BLOCK_COLUMNS):
            panel_start = (point * out_channels + column) * in_channels
            for row in range(0, tile_count, BLOCK_ROWS):
                prefetch_start = panel_start + panel_size + min(row // BLOCK_ROWS, 3) * (panel_size // 4)
                start = row * point_count + point
                multiply_block(
                    tiles, start * in_channels, point_count * in_channels,
                    panels, panel_start,
                    products, start * out_channels + column, point_count * out_channels,
                    tile_count - row, in_channels, prefetch_start,
                )  # fmt: skip


def pack_filters(weight: np.ndarray) -> np.ndarray:
    """Transform `(out_channels, in_channels, k, k)` weights, in panels of `BLOCK_COLUMNS` output channels."""
    out_channels, in_channels, size, _ = weight.shape
    scheme = SCHEMES[size]
    filters = weight.reshape(-1, BLOCK_COLUMNS, in_channels, size, size).transpose(3, 4, 0, 2, 1)
    panels = _allocate_aligned(1, scheme.point_count, out_channels * in_channels)
    transform_to_tiles(scheme.filter, filters.copy().reshape(1, size, size, -1), 1, panels)
    return panels
