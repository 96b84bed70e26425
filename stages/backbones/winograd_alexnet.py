"""The `CropNetwork` of AlexNet on the CPU, without PyTorch.

Winograd convolution in float32 needs under a fifth of the multiplications of direct convolution.
"""

from typing import TYPE_CHECKING

import numpy as np

from rcnn.stages.backbones.layers import (
    CONVOLUTIONS,
    FC_LAYERS,
    Weights,
    compute_alexnet_pool5_length,
    get_layer_arrays,
    require_fc6_input_length,
    require_layers,
    select_convolution_weights,
)
from rcnn.stages.common.threads import thread_map
from rcnn.stages.kernels.winograd import ScratchBuffers
from rcnn.stages.kernels.winograd_inference import WinogradBlock
from rcnn.stages.ops.quantization import QuantizedFeatures, quantize_batches

if TYPE_CHECKING:
    from rcnn.stages.warp import LazyCrops

# The early blocks have large activations, which a small batch keeps in the CPU cache. The late blocks and
# fc6 have large weights, which are read from memory once per batch.
_EARLY_BLOCK_COUNT = 2
_EARLY_BATCH_SIZE = 2
_LATE_BATCH_SIZE = 12
_FC_BATCH_SIZE = 500
CROPS_PER_TASK = 6 * _LATE_BATCH_SIZE


class WinogradAlexNet:
    """The features of a crop are independent of the other crops in its batch."""

    def __init__(self, weights: Weights, **_: str) -> None:
        self._weights = weights
        self._blocks = []
        if select_convolution_weights(weights):
            require_layers(weights, CONVOLUTIONS)
            buffers = ScratchBuffers()
            for name, layer in CONVOLUTIONS.items():
                self._blocks.append(WinogradBlock(layer, *get_layer_arrays(weights, name), buffers))

    def compute_pool5(self, crops: "LazyCrops", *, storage: str, jobs: int) -> QuantizedFeatures:
        """See `CropNetwork`."""
        require_layers(self._weights, CONVOLUTIONS)

        def compute_task(start: int) -> np.ndarray:
            activations = _run_blocks(self._blocks, crops, start, min(start + CROPS_PER_TASK, len(crops)))
            return activations.transpose(0, 3, 1, 2).reshape(len(activations), -1)

        batches = thread_map(compute_task, range(0, len(crops), CROPS_PER_TASK), jobs)
        return quantize_batches(batches, compute_alexnet_pool5_length(crops.settings.size), storage)

    def compute_fc_features(
        self, pool5: QuantizedFeatures, layer: str, *, storage: str, jobs: int
    ) -> QuantizedFeatures:
        """See `CropNetwork`."""
        require_layers(self._weights, FC_LAYERS[layer])
        linear_layers = [get_layer_arrays(self._weights, name) for name in FC_LAYERS[layer]]
        require_fc6_input_length(linear_layers[0][0].shape[1], pool5.codes.shape[1])

        def compute_batch(start: int) -> np.ndarray:
            features = pool5.read_rows(slice(start, start + _FC_BATCH_SIZE))
            for weight, bias in linear_layers:
                features = features @ weight.T
                features += bias
                np.maximum(features, 0, out=features)
            return features

        batches = thread_map(compute_batch, range(0, len(pool5), _FC_BATCH_SIZE), jobs)
        return quantize_batches(batches, len(linear_layers[-1][0]), storage)

    def compute_activations(self, crops: np.ndarray, *, block_count: int) -> np.ndarray:
        """See `CropNetwork`."""
        return _run_blocks(self._blocks[:block_count], crops, 0, len(crops))


def _run_blocks(
    blocks: list[WinogradBlock], crops: "LazyCrops | np.ndarray", start: int, stop: int
) -> np.ndarray:
    """Return the `(n, H, W, C)` activations of the non-empty range `crops[start:stop]`."""
    outputs = []
    for late_start in range(start, stop, _LATE_BATCH_SIZE):
        early_outputs = [
            _run_in_sequence(blocks[:_EARLY_BLOCK_COUNT], crops[index : index + _EARLY_BATCH_SIZE])
            for index in range(late_start, min(late_start + _LATE_BATCH_SIZE, stop), _EARLY_BATCH_SIZE)
        ]
        outputs.append(_run_in_sequence(blocks[_EARLY_BLOCK_COUNT:], np.concatenate(early_outputs)))
    return np.concatenate(outputs)


def _run_in_sequence(blocks: list[WinogradBlock], activations: np.ndarray) -> np.ndarray:
    for block in blocks:
        activations = block(activations)
    return activations
