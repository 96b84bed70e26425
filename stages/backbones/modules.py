"""Backbones as `nn.Module`s from images to a feature map: the reference for all kernels."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn.stages.backbones.base import (
    CLASSIFIER_PREFIXES,
    MAP_STRIDE,
    Backbone,
    load_state_dict,
    pool_to_grid,
    seed_global_generators,
)
from rcnn.stages.backbones.layers import CONVOLUTIONS, POOL_SIZE, POOL_STRIDE, Weights
from rcnn.stages.backbones.plugin import PluginBackbone
from rcnn.stages.backbones.published import get_timm_config
from rcnn.stages.backbones.spec import ALEXNET, BLOCK_COUNT, VGG16, get_plugin
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD


class SequentialBackbone(Backbone):
    """AlexNet or VGG16. `block_starts` are indices into `features`, and `padding` surrounds the input."""

    def __init__(self, features: nn.Module, block_starts: Sequence[int], *, padding: int = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({"features": features})
        self._block_starts = block_starts
        self._padding = padding

    def forward(self, images: Tensor) -> Tensor:
        """Return the output of the last layer."""
        return self.layers.features(functional.pad(images, [self._padding] * 4) if self._padding else images)

    def get_block_indices(self) -> dict[str, int]:
        """Look up the layer index in a key such as `features.3.weight`."""
        keys = self.layers.state_dict()
        return {key: bisect(self._block_starts, int(key.split(".")[1])) - 1 for key in keys}

    def select_blocks(self, start: int, stop: int = BLOCK_COUNT) -> Backbone:
        """A slice of an `nn.Sequential` keeps the names of its layers."""
        bounds = [*self._block_starts, None]
        return SequentialBackbone(self.layers.features[bounds[start] : bounds[stop]], self._block_starts)


class TimmBackbone(Backbone):
    """Any timm model that exposes its feature maps."""

    def __init__(self, name: str, *, for_maps: bool) -> None:
        import timm

        super().__init__()
        config = get_timm_config(name)
        model_name = name.removeprefix("timm/")
        options: dict[str, Any] = {"output_stride": MAP_STRIDE} if for_maps else {}
        if config.fixed_input_size:
            options = {"dynamic_img_size": True}
        try:
            self.layers = timm.create_model(model_name, num_classes=0, **options)
        except (TypeError, AssertionError):  # The architecture does not support the option.
            self.layers = timm.create_model(model_name, num_classes=0)
        if not hasattr(self.layers, "forward_intermediates"):
            raise RcnnError(f"timm exposes no feature map of {name}. Choose another backbone.name.")

        self.stride = self.layers.feature_info[-1]["reduction"]
        self._is_dynamic = getattr(self.layers, "dynamic_img_size", False)
        self._fixed_size = config.input_size[1:] if config.fixed_input_size else None
        # Converts ImageNet's normalization to the model's.
        mean, std = np.array([config.mean, config.std], np.float32)
        self._gain = nn.Buffer(torch.tensor(IMAGENET_STD / std).view(3, 1, 1))
        self._offset = nn.Buffer(torch.tensor((IMAGENET_MEAN - mean) / std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Resize the images if the architecture requires it, and return its last, normalized map."""
        size = self._fixed_size or images.shape[2:]
        if self._is_dynamic:
            size = tuple(max(1, round(side / self.stride)) * self.stride for side in images.shape[2:])
        if size != images.shape[2:]:
            images = functional.interpolate(images, size, mode="bilinear")
        images = images * self._gain + self._offset
        return self.layers.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)[0]

    def compute_pool5(self, crops: Tensor) -> Tensor:
        """Flatten the map after `pool_to_grid`."""
        return pool_to_grid(self(crops)).flatten(1)

    def get_block_indices(self) -> dict[str, int]:
        """Divide timm's coarse parameter groups evenly among the blocks."""
        from timm.models import group_parameters

        groups = group_parameters(self.layers, self.layers.group_matcher(coarse=True))
        head_prefixes = (*CLASSIFIER_PREFIXES, "conv_head", "norm")
        depth = sum(not keys[0].startswith(head_prefixes) for keys in groups.values())
        return {
            key: min(index * BLOCK_COUNT // depth, BLOCK_COUNT - 1)
            for index, keys in groups.items()
            for key in keys
        }


def create_backbone(name: str, weights: Weights | None, *, for_maps: bool = False, seed: int = 0) -> Backbone:
    """Return the frozen backbone `name` on the CPU, with `weights` or else a random initialization.

    With `for_maps`, the stride is 16 px or one patch where the architecture allows it, and the map tiles
    the image. The module stays in eval mode, so batch normalization keeps its statistics during training.
    """
    if plugin := get_plugin(name):
        plugin_backbone = PluginBackbone(plugin, seed=seed)
        if weights is not None:
            plugin_backbone.set_weights(weights)
        return plugin_backbone
    with seed_global_generators(seed):
        create_sequential = {ALEXNET: _create_alexnet, VGG16: _create_vgg16}.get(name)
        backbone = create_sequential(for_maps) if create_sequential else TimmBackbone(name, for_maps=for_maps)
    if weights is not None:
        load_state_dict(backbone.layers, weights, name)
    return backbone.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _create_alexnet(for_maps: bool) -> Backbone:
    """Build `torchvision.models.alexnet().features` from the table, since importing torchvision is slow."""
    features = nn.Sequential()
    block_starts = []
    for layer in CONVOLUTIONS.values():
        block_starts.append(len(features))
        features.append(nn.Conv2d(*layer[:5]))
        # Pooling before the ReLU gives the same values, and leaves the ReLU a quarter of them.
        if layer.is_pooled:
            features.append(nn.MaxPool2d(POOL_SIZE, POOL_STRIDE))
        features.append(nn.ReLU(inplace=True))
    if for_maps:
        del features[-2]
    # The unpadded pooling layers lose half a stride on every side.
    return SequentialBackbone(features, block_starts, padding=MAP_STRIDE // 2 if for_maps else 0)


def _create_vgg16(for_maps: bool) -> Backbone:
    from torchvision.models import vgg16

    with torch.device("meta"):  # Allocates no memory for the fully connected layers.
        features = vgg16().features
    for layer in features.to_empty(device="cpu"):
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    return SequentialBackbone(features[:-1] if for_maps else features, (0, 5, 10, 17, 24))
