"""Faster CPU replacements for the forward and backward passes of `nn.Conv2d` and `nn.Linear`.

Convolutions use Winograd's algorithm, and linear layers numpy's BLAS. The work is divided into chunks of a
fixed size, so the result is bit-identical for any number of threads. Outputs and gradients live in reused
buffers: a layer's are valid until its next forward pass.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.stages.common.devices import as_array
from rcnn.stages.kernels import winograd

_IMAGES_PER_CHUNK = 16
_POINTS_PER_CHUNK = 3
_UNITS_PER_CHUNK = 512


def replace_layers_with_kernels(model: nn.Module, *, jobs: int) -> None:
    """Replace the linear layers and stride-1 convolutions in `model` by kernels with the same parameters.

    The convolutions must be AlexNet's: 3 x 3 or 5 x 5, size-preserving, and on square inputs.
    """
    workers = _Workers(jobs)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _KernelLayer(layer, _Linear, workers))
        elif isinstance(layer, nn.Conv2d) and layer.stride == (1, 1):
            model.set_submodule(name, _KernelLayer(layer, _Convolution, workers))


class _Workers:
    """Threads that outlive a call, unlike those of `thread_map`, so that their buffers are reused."""

    def __init__(self, jobs: int) -> None:
        # Overflow needs no warning, since the trainer reports a loss that is not finite.
        self._executor = ThreadPoolExecutor(jobs, initializer=lambda: np.seterr(all="ignore"))
        self.buffers = winograd.ScratchBuffers()

    def map_chunks(self, function: Callable[[slice], Any], count: int, chunk_size: int) -> list[Any]:
        chunks = (slice(start, start + chunk_size) for start in range(0, count, chunk_size))
        return list(self._executor.map(function, chunks))

    def matmul(self, left: np.ndarray, right: np.ndarray) -> Tensor:
        product = np.empty((len(left), right.shape[1]), np.float32)

        def multiply_columns(units: slice) -> None:
            np.matmul(left, right[:, units], out=product[:, units])

        self.map_chunks(multiply_columns, right.shape[1], _UNITS_PER_CHUNK)
        return torch.from_numpy(product)


class _KernelLayer(nn.Module):
    def __init__(self, layer: nn.Module, function: type[torch.autograd.Function], workers: _Workers) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self._function = function
        self._workers = workers

    def forward(self, inputs: Tensor) -> Tensor:
        return self._function.apply(inputs, self.weight, self.bias, self._workers)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, workers: _Workers) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.state = workers, id(weight)
        return workers.matmul(as_array(inputs), as_array(weight).T).add_(bias)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> Any:
        inputs, weight = map(as_array, context.saved_tensors)
        workers, layer_id = context.state
        gradient = as_array(output_gradient.contiguous())
        weight_gradient = workers.buffers.get(layer_id, *weight.shape)

        def backward_chunk(units: slice) -> None:
            np.matmul(gradient[:, units].T, inputs, out=weight_gradient[units])

        workers.map_chunks(backward_chunk, len(weight), _UNITS_PER_CHUNK)
        input_gradient = workers.matmul(gradient, weight) if context.needs_input_grad[0] else None
        return input_gradient, torch.from_numpy(weight_gradient), output_gradient.sum(0), None


class _Tiling:
    """The Winograd transforms of a size-preserving convolution on `(n, size, size, channels)` images."""

    def __init__(self, kernel_size: int, size: int, buffers: winograd.ScratchBuffers) -> None:
        self.scheme = winograd.SCHEMES[kernel_size]
        self._size = size
        self._buffers = buffers
        self._padding = kernel_size // 2
        self._tiled_size = self.scheme.round_to_tiles(size)

    def get_tile_buffer(self, key: object, count: int, channels: int) -> np.ndarray:
        """Return a `(count, tiles, points, channels)` buffer."""
        tile_count = (self._tiled_size // self.scheme.tile_size) ** 2
        return self._buffers.get(key, count, tile_count, self.scheme.point_count, channels)

    def convolve(self, images: np.ndarray, panels: np.ndarray, tiles: np.ndarray | None = None) -> np.ndarray:
        """Return the convolution in a buffer of this thread. `tiles` receives the transformed input."""
        padded = self._pad(images, self._padding)
        outputs = winograd.convolve_padded(self.scheme, padded, panels, self._buffers, tiles=tiles)
        return outputs[:, : self._size, : self._size]

    def backpropagate_to_products(self, gradient: np.ndarray, product_gradient: np.ndarray) -> None:
        """Fill `product_gradient` from the `gradient` of the result of `convolve`."""
        transform = self.scheme.output_transposed
        winograd.transform_to_tiles(transform, self._pad(gradient, 0), transform.input_size, product_gradient)

    def _pad(self, images: np.ndarray, padding: int) -> np.ndarray:
        count, _, _, channels = images.shape
        size = self._tiled_size + 2 * padding
        interior = slice(padding, padding + self._size)
        # One buffer per geometry, so that its border stays zero.
        padded = self._buffers.get((images.shape[1:], size, padding), count, size, size, channels)
        padded[:, interior, interior] = images
        return padded


def _flatten(tiles: np.ndarray) -> np.ndarray:
    return tiles.reshape(-1, *tiles.shape[2:])


def _to_channels_last(images: Tensor) -> np.ndarray:
    return as_array(images).transpose(0, 2, 3, 1)


def _to_channels_first(images: np.ndarray) -> Tensor:
    return torch.from_numpy(images.transpose(0, 3, 1, 2))


class _Convolution(torch.autograd.Function):
    """A size-preserving convolution of stride 1.

    The input gradient is also a convolution, with flipped filters. The filter gradient is, per point, the
    input tiles times the gradient of the products, backpropagated through the filter transform.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, workers: _Workers) -> Any:
        images = _to_channels_last(inputs)
        count, size, _, in_channels = images.shape
        tiling = _Tiling(weight.shape[2], size, workers.buffers)
        tiles = tiling.get_tile_buffer((id(weight), "tiles"), count, in_channels)
        outputs = workers.buffers.get((id(weight), "outputs"), count, size, size, len(weight))
        filters = [as_array(weight)]
        if context.needs_input_grad[0]:
            filters.append(np.flip(filters[0], (2, 3)).swapaxes(0, 1))
        panels = workers.map_chunks(lambda chunk: winograd.pack_filters(*filters[chunk]), len(filters), 1)

        def forward_chunk(chunk: slice) -> None:
            convolved = tiling.convolve(images[chunk], panels[0], _flatten(tiles[chunk]))
            np.add(convolved, as_array(bias), out=outputs[chunk])

        workers.map_chunks(forward_chunk, count, _IMAGES_PER_CHUNK)
        context.state = workers, id(weight), tiling, tiles, panels[-1]
        return _to_channels_first(outputs)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> Any:
        workers, layer_id, tiling, tiles, flipped_panels = context.state
        gradient = _to_channels_last(output_gradient)
        count, size, _, out_channels = gradient.shape
        product_gradient = tiling.get_tile_buffer("product gradient", count, out_channels)
        input_gradient = workers.buffers.get((layer_id, "input gradient"), count, size, size, tiles.shape[3])
        needs_input_gradient = context.needs_input_grad[0]

        def backward_chunk(chunk: slice) -> np.ndarray:
            tiling.backpropagate_to_products(gradient[chunk], _flatten(product_gradient[chunk]))
            if needs_input_gradient:
                input_gradient[chunk] = tiling.convolve(gradient[chunk], flipped_panels)
            return gradient[chunk].sum(axis=(0, 1, 2))

        bias_gradients = np.stack(workers.map_chunks(backward_chunk, count, _IMAGES_PER_CHUNK))
        return (
            _to_channels_first(input_gradient) if needs_input_gradient else None,
            _compute_filter_gradient(_flatten(tiles), _flatten(product_gradient), tiling, workers),
            torch.from_numpy(bias_gradients).sum(0),
            None,
        )


def _compute_filter_gradient(
    tiles: np.ndarray, product_gradient: np.ndarray, tiling: _Tiling, workers: _Workers
) -> Tensor:
    left = product_gradient.transpose(1, 2, 0)
    right = tiles.transpose(1, 0, 2)
    channels = (left.shape[1], right.shape[2])
    point_gradient = workers.buffers.get("point gradient", len(left), *channels)

    def multiply_points(points: slice) -> None:
        np.matmul(left[points], right[points], out=point_gradient[points])

    workers.map_chunks(multiply_points, len(left), _POINTS_PER_CHUNK)
    transform = tiling.scheme.filter_transposed
    size = transform.output_size
    gradient = np.empty((1, size, size, math.prod(channels)), np.float32)
    winograd.transform_from_tiles(transform, point_gradient.reshape(1, len(left), -1), gradient)
    return torch.from_numpy(gradient.reshape(size, size, *channels)).permute(2, 3, 0, 1)
