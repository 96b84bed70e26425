"""A user's `nn.Module` as a backbone, with checks of what it returns."""

import copy
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.stages.backbones.base import Backbone, describe_mismatch, pool_to_grid, seed_global_generators
from rcnn.stages.backbones.layers import Weights
from rcnn.stages.backbones.spec import BLOCK_COUNT
from rcnn.stages.common.component import Component
from rcnn.stages.common.devices import limit_torch_threads

# The side of the test image that measures the stride, in pixels: a multiple of 14 and of 32.
PROBE_SIZE = 224
# Besides the module's tensors, the weights hold the `(C, H, W)` of the test image's map. A model file also
# holds samples of that map, which reveal a change of `forward`.
_MAP_SHAPE_KEY = "map_shape"
_REFERENCE_KEY = "reference_output"
_REFERENCE_LENGTH = 1000
# Relative to the largest value. It allows for the rounding of another CPU.
_REFERENCE_TOLERANCE = 1e-3


class PluginBackbone(Backbone):
    """A frozen float32 copy of the module that `plugin` returns under `seed`, on the CPU and in eval mode."""

    def __init__(self, plugin: Component, *, seed: int = 0) -> None:
        super().__init__()
        self._plugin = plugin
        with seed_global_generators(seed), limit_torch_threads(1):
            module = plugin()
            self._validate_module(module)
            with plugin.translate_errors():
                # The prefix `plugin.` keeps the user's keys apart from those of fc6 and fc7.
                self.layers = nn.ModuleDict({"plugin": copy.deepcopy(module)}).cpu().float().eval()
            with torch.no_grad():  # The first call also initializes lazy layers.
                self._map_shape = self._run_module(_create_test_images(1, PROBE_SIZE, PROBE_SIZE)).shape[1:]
        self.stride = max(1, round(PROBE_SIZE / self._map_shape[2]))
        self._trainable_keys = [
            key
            for key, parameter in self.layers.named_parameters()
            if parameter.requires_grad and parameter.is_floating_point() and parameter.numel()
        ]
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the module's output. Raises `PluginError` unless that is a finite feature map."""
        feature_maps = self._run_module(images)
        if not feature_maps.isfinite().all():
            advice = ". If training diverged, lower the learning rate" if feature_maps.requires_grad else ""
            raise self._plugin.create_error(f"returned a feature map with NaN or infinite values{advice}")
        return feature_maps

    def compute_pool5(self, crops: Tensor) -> Tensor:
        """Flatten the map after `pool_to_grid`."""
        return pool_to_grid(self(crops)).flatten(1)

    def get_block_indices(self) -> dict[str, int]:
        """Divide the trainable layers evenly, in order of definition. The last is in the last block."""
        layer_names = {key: key.rpartition(".")[0] for key in self._trainable_keys}
        numbers = {name: number for number, name in enumerate(dict.fromkeys(layer_names.values()), start=1)}
        return {key: (numbers[name] * BLOCK_COUNT - 1) // len(numbers) for key, name in layer_names.items()}

    def get_weights(self) -> Weights:
        """Return the parameters and all buffers, also those that `state_dict` omits."""
        tensors = self._get_tensors()
        arrays = {key: tensor.contiguous().numpy() for key, tensor in tensors.items() if _is_storable(tensor)}
        return arrays | {_MAP_SHAPE_KEY: np.array(self._map_shape)}

    def set_weights(self, weights: Weights) -> None:
        """Load the `get_weights` of an earlier module. Raises `PluginError` if its architecture differs."""
        tensors = self._get_tensors()
        arrays = {key: array for key, array in weights.items() if key.startswith("plugin.")}
        shapes = {
            key: tensor.shape for key, tensor in tensors.items() if key in arrays or _is_storable(tensor)
        }
        if mismatch := describe_mismatch(arrays, shapes):
            self._raise_architecture_error(f"they {mismatch.replace('plugin.', '', 1)}")
        if not np.array_equal(weights.get(_MAP_SHAPE_KEY, ()), self._map_shape):
            self._raise_architecture_error("its feature map has another shape")
        for key, array in arrays.items():
            tensors[key].copy_(torch.tensor(array))
        if (expected := weights.get(_REFERENCE_KEY)) is not None:
            actual = self.compute_reference_output()[_REFERENCE_KEY]
            tolerance = _REFERENCE_TOLERANCE * np.abs(expected).max()
            if actual.shape != expected.shape or np.abs(actual - expected).max() > tolerance:
                self._raise_architecture_error("it computes another feature map from them")

    @limit_torch_threads(1)
    def compute_reference_output(self) -> Weights:
        """Return the array by which `set_weights` recognizes this module's computation."""
        values = self(_create_test_images(1, PROBE_SIZE, PROBE_SIZE)).flatten().numpy(force=True)
        return {_REFERENCE_KEY: values[np.linspace(0, len(values) - 1, _REFERENCE_LENGTH, dtype=np.int64)]}

    @limit_torch_threads(1)
    def validate(self, *, crop_size: int | None, frozen_block_count: int) -> None:
        """Run test crops or, without `crop_size`, a test image: forward and, if any block learns, back."""
        if crop_size:
            images = _create_test_images(2, crop_size, crop_size)
        elif min(self._map_shape[1:]) > 1:
            images = _create_test_images(1, PROBE_SIZE, PROBE_SIZE + 2 * self.stride)
        else:
            raise self._plugin.create_error(
                f"returned a {tuple(self._map_shape)} map, which is too small for RoI pooling. "
                "Remove the global pooling, or use --preset classic"
            )
        self.unfreeze(frozen_block_count)
        with seed_global_generators(0):
            feature_maps = self(images)
            is_repeatable = torch.allclose(feature_maps, self(images), atol=1e-5)
        if not is_repeatable:
            raise self._plugin.create_error(
                "returned different maps for the same images. It must not be random in eval mode"
            )
        if feature_maps.requires_grad:
            with self._plugin.translate_errors():
                feature_maps.sum().backward()

    def _validate_module(self, module: object) -> None:
        if not isinstance(module, nn.Module):
            raise self._plugin.create_error(f"must return a torch.nn.Module, not {type(module).__name__}")
        # A hook passes activations through shared state, so concurrent images would get each other's.
        if any(layer._forward_hooks for layer in module.modules()):
            raise self._plugin.create_error(
                "has forward hooks, which are not thread-safe. To return an inner layer's output, use "
                "torchvision's create_feature_extractor"
            )
        if invalid_name := next((name for name, _ in module.named_modules() if {"/", ":"} & {*name}), None):
            raise self._plugin.create_error(f"has the layer {invalid_name!r}. A name must not contain / or :")

    def _run_module(self, images: Tensor) -> Tensor:
        with self._plugin.translate_errors():
            # The module may `view` its input, or modify it in place.
            output = self.layers.plugin(images.clone(memory_format=torch.contiguous_format))
        if not isinstance(output, Tensor) or not output.is_floating_point():
            actual = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise self._plugin.create_error(f"must return a float tensor from forward, not {actual}")
        if output.ndim != 4 or len(output) != len(images) or not output.numel():
            raise self._plugin.create_error(
                f"must map images of shape {tuple(images.shape)} to the shape ({len(images)}, C, h, w), "
                f"but returned {tuple(output.shape)}"
            )
        return output.float()

    def _get_tensors(self) -> dict[str, Tensor]:
        tensors = chain(self.layers.named_parameters(), self.layers.named_buffers())
        return {key: tensor.detach() for key, tensor in tensors}

    def _raise_architecture_error(self, difference: str) -> None:
        raise self._plugin.create_error(
            f"no longer has the architecture of the stored weights: {difference}. Load the version of the "
            "plugin that they were trained with, or train again"
        )


def _is_storable(tensor: Tensor) -> bool:
    """Return whether a model file can hold `tensor`. Others, such as a mask of -inf, stay the module's."""
    return bool(tensor.numel() and not tensor.is_complex() and tensor.isfinite().all())


def _create_test_images(count: int, height: int, width: int) -> Tensor:
    """Return noise in [-2, 2] that depends on no random generator, because model files record its map."""
    indices = torch.arange(count * 3 * height * width)
    return (indices * indices % 1009 / 252 - 2).view(count, 3, height, width)
