"""A convolution with its ReLU and max pooling, for inference. The reference is `backbones/modules.py`."""

import math

import numpy as np

from rcnn.stages.common.convolution import Convolution
from rcnn.stages.kernels.jit import kernel
from rcnn.stages.kernels.winograd import SCHEMES, ScratchBuffers, convolve_padded, pack_filters

# Compile-time constants, so that the pooling loops unroll.
_POOL_SIZE = 3
_POOL_STRIDE = 2


class WinogradBlock:
    """A convolution with `(out_channels, in_channels, k, k)` weights, a ReLU and optional 3 x 3 pooling.

    Winograd convolution needs a stride of 1. So `stride` x `stride` pixels are folded into the channels
    (space-to-depth), in the input and the filters: AlexNet's conv1 becomes 3 x 3 over 48 channels.
    """

    def __init__(
        self, layer: Convolution, weight: np.ndarray, bias: np.ndarray, buffers: ScratchBuffers
    ) -> None:
        self._layer = layer
        self._bias = bias.copy()
        self._buffers = buffers
        self._folded_channels = layer.in_channels * layer.stride**2
        folded_size = math.ceil(layer.kernel_size / layer.stride)
        filters = np.zeros((len(bias), folded_size, folded_size, self._folded_channels), np.float32)
        _pad_and_fold(weight.transpose(0, 2, 3, 1).copy(), 0, layer.stride, filters)
        self._scheme = SCHEMES[folded_size]
        self._panels = pack_filters(filters.transpose(0, 3, 1, 2))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map `(n, size, size, in_channels)` inputs to float32 `(n, out_size, out_size, out_channels)`."""
        layer = self._layer
        count, input_size = inputs.shape[:2]
        output_size = used_size = (input_size + 2 * layer.padding - layer.kernel_size) // layer.stride + 1
        if layer.is_pooled:
            output_size = (used_size - _POOL_SIZE) // _POOL_STRIDE + 1
            used_size = (output_size - 1) * _POOL_STRIDE + _POOL_SIZE
        size = self._scheme.round_to_tiles(used_size) + self._scheme.filter.input_size - 1
        # A separate buffer per block and input size keeps the zeros of its padding.
        padded = self._buffers.get((id(self), input_size), count, size, size, self._folded_channels)
        _pad_and_fold(np.ascontiguousarray(inputs, np.float32), layer.padding, layer.stride, padded)
        convolved = convolve_padded(self._scheme, padded, self._panels, self._buffers)
        outputs = np.empty((count, output_size, output_size, layer.out_channels), np.float32)
        _pool_and_activate(convolved, self._bias, layer.is_pooled, outputs)
        return outputs


@kernel
def _pad_and_fold(inputs: np.ndarray, padding: int, stride: int, folded: np.ndarray) -> None:
    """Copy `inputs`, shifted by `padding`, into `folded` as far as they fit. Other values are not written."""
    count, size, _, channels = inputs.shape
    _, folded_size, _, folded_channels = folded.shape
    copied_size = min(size, folded_size * stride - padding)
    source, target = inputs.reshape(-1), folded.reshape(-1)
    for image in range(count):
        for y in range(copied_size):
            row, subrow = divmod(y + padding, stride)
            row_start = (image * size + y) * size * channels
            for column in range(padding // stride, (copied_size + padding - 1) // stride + 1):
                x = column * stride - padding
                x_start, x_stop = max(x, 0), min(x + stride, copied_size)
                pixel_start = ((image * folded_size + row) * folded_size + column) * folded_channels
                target_start = np.uint64(pixel_start + (subrow * stride + x_start - x) * channels)
                source_start = np.uint64(row_start + x_start * channels)
                for i in range(np.uint64((x_stop - x_start) * channels)):
                    target[target_start + i] = source[source_start + i]


@kernel(fastmath={"nnan", "nsz"})
def _pool_and_activate(inputs: np.ndarray, bias: np.ndarray, is_pooled: bool, outputs: np.ndarray) -> None:
    """Pool, add the bias and apply the ReLU: equivalent to pooling last, on a quarter of the values."""
    count, size, _, channels = outputs.shape
    for image in range(count):
        for y in range(size):
            for x in range(size):
                if is_pooled:
                    top, left = _POOL_STRIDE * y, _POOL_STRIDE * x
                    for channel in range(channels):
                        value = inputs[image, top, left, channel]
                        for dy in range(_POOL_SIZE):
                            for dx in range(_POOL_SIZE):
                                value = max(value, inputs[image, top + dy, left + dx, channel])
                        outputs[image, y, x, channel] = max(value + bias[channel], np.float32(0))
                else:
                    for channel in range(channels):
                        value = inputs[image, y, x, channel] + bias[channel]
                        outputs[image, y, x, channel] = max(value, np.float32(0))
