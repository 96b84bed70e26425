"""The base class of the backbones in PyTorch, and the functions that they share."""

import math
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn.stages.backbones.layers import HEAD_KEYS, Weights
from rcnn.stages.backbones.spec import BLOCK_COUNT
from rcnn.stages.common.errors import RcnnError

# The stride of the feature maps in Fast and Faster R-CNN.
MAP_STRIDE = 16
CLASSIFIER_PREFIXES = ("head", "fc.", "classifier")
# The length of AlexNet's pool5.
_MAX_POOL5_LENGTH = 256 * 6 * 6

_global_generators_lock = threading.RLock()


class Backbone(nn.Module):
    """Maps `(n, 3, height, width)` images with ImageNet normalization to `(n, C, H, W)` feature maps.

    `layers` has the publisher's parameter names. A subclass defines `forward` and `get_block_indices`.
    """

    layers: Any
    stride = MAP_STRIDE

    def get_block_indices(self) -> dict[str, int]:
        """Return the block of every trainable parameter of `layers`, in `[0, BLOCK_COUNT)`."""
        raise NotImplementedError

    def compute_pool5(self, crops: Tensor) -> Tensor:
        """Return `(n, C * H * W)` features, flattened in that order."""
        return self(crops).flatten(1)

    def select_blocks(self, start: int, stop: int = BLOCK_COUNT) -> "Backbone":
        """Return a module that shares the blocks `[start, stop)`. Only a splittable backbone can omit any."""
        if (start, stop) != (0, BLOCK_COUNT):
            raise NotImplementedError
        return self

    def unfreeze(self, frozen_block_count: int) -> dict[str, nn.Parameter]:
        """Enable gradients after the first `frozen_block_count` blocks, and return those parameters."""
        block_indices = self.get_block_indices()
        return {
            key: parameter.requires_grad_()
            for key, parameter in self.layers.named_parameters()
            if key in block_indices and block_indices[key] >= frozen_block_count
        }

    def get_weights(self) -> Weights:
        """Return the parameters and buffers of a backbone on the CPU."""
        return {key: tensor.contiguous().numpy() for key, tensor in self.layers.state_dict().items()}


def pool_to_grid(feature_maps: Tensor) -> Tensor:
    """Average-pool `(n, C, H, W)` maps to the finest square grid of at most as many values as AlexNet's."""
    grid_size = max(1, math.isqrt(_MAX_POOL5_LENGTH // feature_maps.shape[1]))
    return functional.adaptive_avg_pool2d(feature_maps, min(grid_size, feature_maps.shape[2]))


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch's CPU, numpy and Python, and restore them afterwards.

    Layers initialize themselves from those, so only one thread at a time may enter.
    """
    with _global_generators_lock, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        yield


def load_state_dict(layers: nn.Module, weights: Weights, name: str) -> None:
    """Copy `weights` into `layers`. A classifier is ignored, and any other mismatch raises `RcnnError`."""
    shapes = {key: tensor.shape for key, tensor in layers.state_dict().items()}
    ignored_prefixes = (*CLASSIFIER_PREFIXES, *HEAD_KEYS)
    arrays = {
        key: array for key, array in weights.items() if key in shapes or not key.startswith(ignored_prefixes)
    }
    if mismatch := describe_mismatch(arrays, shapes):
        raise RcnnError(
            f"The weights do not fit {name}: they {mismatch}. Check that backbone.name is the "
            "architecture of backbone.weights."
        )
    layers.load_state_dict({key: torch.tensor(array) for key, array in arrays.items()}, strict=False)


def describe_mismatch(weights: Weights, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Return the first difference between `weights` and the expected `shapes`, as in "lack conv1.bias"."""
    mismatches = [f"lack {key}" for key in shapes if key not in weights and "num_batches_tracked" not in key]
    mismatches += [
        f"have {key} in another shape"
        for key, array in weights.items()
        if key in shapes and array.shape != shapes[key]
    ]
    mismatches += [f"have the unknown {key}" for key in weights if key not in shapes]
    return next(iter(mismatches), None)
