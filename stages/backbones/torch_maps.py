"""The `MapNetwork` of any backbone in PyTorch, on any device."""

import numpy as np
import torch

from rcnn.stages.backbones.layers import Weights
from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.common.device_batches import DeviceBatchRunner
from rcnn.stages.common.devices import as_tensor, limit_torch_threads, resolve_device


class TorchMapNetwork:
    """Computes in float32 on either engine."""

    def __init__(self, weights: Weights, *, name: str, engine: str, device: str) -> None:
        self._device = resolve_device(device)
        self._backbone = create_backbone(name, weights, for_maps=True).to(self._device)
        self._runner = DeviceBatchRunner(self._device, batch_size=1)
        self.stride = self._backbone.stride

    def compute_feature_map(self, image: np.ndarray, *, jobs: int) -> np.ndarray:
        """See `MapNetwork`."""
        images = as_tensor(image[None], self._device).movedim(3, 1)

        @limit_torch_threads(jobs)
        def compute_batch(batch: slice) -> list[torch.Tensor]:
            return [self._backbone(images[batch]).movedim(1, 3).contiguous()]

        [[feature_map]] = self._runner.run(compute_batch, 1)
        return feature_map
