"""The `CropNetwork` of any backbone in PyTorch. Warping and quantization also run on the device."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rcnn.stages.backbones.fully_connected import FullyConnectedLayers
from rcnn.stages.backbones.layers import (
    CONVOLUTIONS,
    FC_LAYERS,
    Weights,
    require_layers,
    select_convolution_weights,
)
from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.backbones.spec import ALEXNET, get_backbone_spec
from rcnn.stages.common.device_batches import DeviceBatchRunner
from rcnn.stages.common.devices import as_tensor, configure_torch, is_gpu, resolve_device
from rcnn.stages.ops.quantization import QuantizedFeatures, compute_codes

if TYPE_CHECKING:
    from rcnn.stages.warp import LazyCrops

# Batch sizes on the CPU and on a GPU. VGG16's first activations take 13 MB per crop.
_ALEXNET_BATCH_SIZES = (72, 512)
_DEFAULT_BATCH_SIZES = (8, 128)
_FC_BATCH_SIZES = (500, 4096)


class TorchCropNetwork:
    """On a GPU, the fast engine computes pool5, fc6 and fc7 of a ReLU convnet in float16."""

    def __init__(self, weights: Weights, *, name: str, engine: str, device: str) -> None:
        self._device = resolve_device(device)
        self._keys = list(weights)
        self._has_backbone = bool(select_convolution_weights(weights))
        if self._has_backbone:
            self._backbone = create_backbone(name, weights).to(self._device)
        self._fc_layers = FullyConnectedLayers(weights).to(self._device)

        self._is_signed = not get_backbone_spec(name).is_relu_convnet
        use_float16 = engine == "fast" and not self._is_signed
        on_gpu = is_gpu(self._device)
        batch_size = (_ALEXNET_BATCH_SIZES if name == ALEXNET else _DEFAULT_BATCH_SIZES)[on_gpu]
        self._pool5_runner = DeviceBatchRunner(self._device, batch_size=batch_size, use_float16=use_float16)
        self._activation_runner = DeviceBatchRunner(self._device, batch_size=batch_size)
        fc_batch_size = _FC_BATCH_SIZES[on_gpu]
        self._fc_runner = DeviceBatchRunner(self._device, batch_size=fc_batch_size, use_float16=use_float16)

    def compute_pool5(self, crops: "LazyCrops", *, storage: str, jobs: int) -> QuantizedFeatures:
        """See `CropNetwork`."""
        if not self._has_backbone:
            require_layers(self._keys, CONVOLUTIONS)
        size = crops.settings.size
        with configure_torch(self._device):
            # Not every architecture accepts an empty batch, so one blank crop determines the empty shape.
            inputs = crops.to_device(self._device) if len(crops) else torch.zeros(1, 3, size, size)

        def compute_batch(batch: slice) -> tuple[Tensor, Tensor]:
            features = self._backbone.compute_pool5(inputs[batch].to(self._device)).float()
            return compute_codes(features, storage, signed=self._is_signed, namespace=torch)

        codes, scale = self._pool5_runner.run(compute_batch, max(len(crops), 1), jobs=jobs)
        return QuantizedFeatures(codes[: len(crops)], scale[: len(crops)])

    def compute_fc_features(
        self, pool5: QuantizedFeatures, layer: str, *, storage: str, jobs: int
    ) -> QuantizedFeatures:
        """See `CropNetwork`."""
        require_layers(self._keys, FC_LAYERS[layer])
        codes = as_tensor(pool5.codes, self._device)
        scale = as_tensor(pool5.scale, self._device)

        def compute_batch(batch: slice) -> tuple[Tensor, Tensor]:
            features = self._fc_layers(codes[batch] * scale[batch, None], last_layer=layer).float()
            return compute_codes(features, storage, signed=False, namespace=torch)

        return QuantizedFeatures(*self._fc_runner.run(compute_batch, len(pool5), jobs=jobs))

    def compute_activations(self, crops: np.ndarray, *, block_count: int) -> np.ndarray:
        """See `CropNetwork`."""
        blocks = self._backbone.select_blocks(0, block_count)

        def compute_batch(batch: slice) -> list[Tensor]:
            return [blocks(as_tensor(crops[batch], self._device).movedim(3, 1)).movedim(1, 3).contiguous()]

        return self._activation_runner.run(compute_batch, len(crops))[0]
