"""Loading a backbone's weights from its publisher, a file, a random seed, or a plugin."""

import math
import pickle
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from rcnn.stages.backbones.layers import (
    CONVOLUTIONS,
    FC_WIDTH,
    LAYER_PREFIXES,
    SOFTMAX,
    Weights,
    get_layer_keys,
    select_convolution_weights,
)
from rcnn.stages.backbones.legacy_checkpoint import read_legacy_checkpoint
from rcnn.stages.backbones.published import fetch_published_weights
from rcnn.stages.backbones.spec import ALEXNET, BLOCK_COUNT, VGG16, WEIGHTS_SUFFIXES, get_plugin
from rcnn.stages.backbones.validation import Shape, validate_layer
from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings

# Prefixes of the safetensors dtypes that NumPy lacks.
_TORCH_ONLY_DTYPES = ("BF16", "F8")
_IMAGENET_CLASSIFIER = ("classifier.6.weight", "classifier.6.bias")
# torchvision's names, and timm's.
_VGG16_HEAD = {"classifier.0": "fc6", "classifier.3": "fc7", "pre_logits.fc1": "fc6", "pre_logits.fc2": "fc7"}
_VGG16_CLASSIFIERS = ("classifier.6.", "head.")
# The input length of fc6 depends on warp.size, and the output length of the softmax on the class count.
_ALEXNET_SHAPES: dict[str, Shape] = {
    **{layer: convolution.weight_shape for layer, convolution in CONVOLUTIONS.items()},
    "fc6": (FC_WIDTH, None),
    "fc7": (FC_WIDTH, FC_WIDTH),
    SOFTMAX: (None, FC_WIDTH),
}


def load_weights(settings: BackboneSettings) -> Weights:
    """Return float32 arrays under the publisher's keys. They are shared, so do not modify them.

    fc6, fc7 and AlexNet's convolutions may be missing: see `list_missing_layers`.
    """
    if plugin := get_plugin(settings.name):
        return _compute_plugin_weights(plugin, settings)
    if settings.weights == "random":
        return _create_random_weights(settings.name, settings.seed)
    path = get_weights_path(settings)
    status = path.stat()
    # On Windows `st_ctime` is the creation time.
    stat_signature = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return dict(_load_file(settings.name, path, stat_signature))


def is_published(settings: BackboneSettings) -> bool:
    """Return whether the weights are a publisher's file, which a checksum identifies."""
    return settings.weights == "pretrained" and not get_plugin(settings.name)


def get_weights_path(settings: BackboneSettings) -> Path:
    """Return the file of `backbone.weights`, and download it if that is "pretrained"."""
    if settings.weights == "pretrained":
        return fetch_published_weights(settings.name)
    path = Path(settings.weights).expanduser()
    if not path.is_file():
        raise RcnnError(f"backbone.weights: there is no file {path}. Give `pretrained`, `random` or a file.")
    return path


def verify_architecture(
    settings: BackboneSettings,
    weights: Weights,
    *,
    crop_size: int | None = None,
    frozen_block_count: int = BLOCK_COUNT,
) -> None:
    """Raise `RcnnError` unless a user's file fits `backbone.name`, and a plugin works. May import torch.

    `weights` are those of `load_weights`. A plugin is tried on crops or, without `crop_size`, on an image.
    """
    if plugin := get_plugin(settings.name):
        from rcnn.stages.backbones.plugin import PluginBackbone

        backbone = PluginBackbone(plugin)
        backbone.set_weights(weights)
        backbone.validate(crop_size=crop_size, frozen_block_count=frozen_block_count)
    elif settings.from_file and settings.name != ALEXNET:
        from rcnn.stages.backbones.modules import create_backbone

        create_backbone(settings.name, weights)


def add_reference_output(name: str, weights: Weights) -> Weights:
    """Return the final `weights` of a model. A plugin's get an array that reveals a later edit of it."""
    if plugin := get_plugin(name):
        from rcnn.stages.backbones.plugin import PluginBackbone

        backbone = PluginBackbone(plugin)
        backbone.set_weights(weights)
        return weights | backbone.compute_reference_output()
    return weights


def initialize_kaiming(
    layer: str, shape: tuple[int, ...], rng: np.random.Generator, *, gain: float = 1
) -> Weights:
    """Return a weight of `shape` with Kaiming's normal initialization times `gain`, and a zero bias."""
    weight = rng.standard_normal(shape, np.float32)
    weight *= math.sqrt(2 / math.prod(shape[1:]))
    weight *= gain
    return dict(zip(get_layer_keys(layer), (weight, np.zeros(shape[0], np.float32)), strict=True))


def _compute_plugin_weights(plugin: Component, settings: BackboneSettings) -> Weights:
    from rcnn.stages.backbones.base import load_state_dict
    from rcnn.stages.backbones.plugin import PluginBackbone

    if settings.weights == "random":
        raise RcnnError(
            f"backbone.weights=random does not apply to {plugin.display_name}, which initializes its own "
            "weights. Set backbone.weights=pretrained for those that it returns, or give a file."
        )
    backbone = PluginBackbone(plugin, seed=settings.seed)
    if settings.from_file:
        path = get_weights_path(settings)
        load_state_dict(
            backbone.layers.plugin, _convert_to_float32(_read_file(path), path), plugin.display_name
        )
    return backbone.get_weights()


def _create_random_weights(name: str, seed: int) -> Weights:
    if name != ALEXNET:
        from rcnn.stages.backbones.modules import create_backbone

        return create_backbone(name, None, seed=seed).get_weights()
    rng = np.random.default_rng(seed)
    weights: Weights = {}
    for layer, convolution in CONVOLUTIONS.items():
        weights |= initialize_kaiming(layer, convolution.weight_shape, rng)
    return weights


@lru_cache(maxsize=1)
def _load_file(name: str, path: Path, stat_signature: object) -> Weights:
    """Read and validate a file. The cache serves all steps of a run, until `stat_signature` changes."""
    stored = _read_file(path)
    if name == ALEXNET:
        stored = _validate_alexnet(stored, path)
    elif name == VGG16:
        stored = _rename_vgg16_head(stored)
    else:
        stored = select_convolution_weights(stored)
    return _convert_to_float32(stored, path)


def _convert_to_float32(stored: Weights, path: Path) -> Weights:
    for key, array in stored.items():
        if array.dtype.kind == "f":
            stored[key] = np.asarray(array, np.float32, order="C")
            if not np.isfinite(stored[key]).all():
                raise RcnnError(
                    f"{key} in {path} has values that are not finite. Fetch or train the weights again."
                )
    return stored


def _rename_vgg16_head(stored: Weights) -> Weights:
    weights = {key: array for key, array in stored.items() if not key.startswith(_VGG16_CLASSIFIERS)}
    for prefix, layer in _VGG16_HEAD.items():
        if f"{prefix}.weight" in weights and f"{prefix}.bias" in weights:
            weight, bias = weights.pop(f"{prefix}.weight"), weights.pop(f"{prefix}.bias")
            weights.update(zip(get_layer_keys(layer), (weight.reshape(len(weight), -1), bias), strict=True))
    return weights


def _read_file(path: Path) -> Weights:
    suffix = path.suffix.lower()
    if suffix not in WEIGHTS_SUFFIXES:
        raise RcnnError(f"backbone.weights: {path} must be a .safetensors or .pth file.")
    try:
        return _read_safetensors(path) if suffix == ".safetensors" else _read_pth(path)
    except RcnnError:
        raise
    except OSError as error:
        raise RcnnError(f"Could not read {path} ({error}). Check the file, or fetch it again.") from error
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise RcnnError(
            f"{path} is damaged, or holds something other than named float tensors. Fetch it again, or save "
            "the network's state_dict() alone."
        ) from error


def _read_safetensors(path: Path) -> Weights:
    with safetensors.safe_open(path, "numpy") as file:
        keys = file.keys()
        if not any(file.get_slice(key).get_dtype().startswith(_TORCH_ONLY_DTYPES) for key in keys):
            return {key: file.get_tensor(key) for key in keys}
    from safetensors.torch import load_file

    return _convert_tensors(load_file(path))


def _read_pth(path: Path) -> Weights:
    with path.open("rb") as file:
        if file.peek(1).startswith(pickle.PROTO):
            return read_legacy_checkpoint(file)
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
        if "storages" in archive.getnames():
            raise RcnnError(
                f"{path} is in the tar format of PyTorch 0.1, which cannot be loaded safely. If you trust "
                "it, convert it: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)"
            )
    import torch

    return _convert_tensors(torch.load(path, map_location="cpu", weights_only=True))


def _convert_tensors(tensors: Mapping[Any, Any]) -> Weights:
    return {
        str(key): (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
        for key, tensor in tensors.items()
    }


def _validate_alexnet(stored: Weights, path: Path) -> Weights:
    """Check the keys and shapes, and return the arrays without ImageNet's classifier."""
    weights = {key: array for key, array in stored.items() if key not in _IMAGENET_CLASSIFIER}
    known_keys = {key for layer in _ALEXNET_SHAPES for key in get_layer_keys(layer)}
    if unknown_keys := sorted(weights.keys() - known_keys):
        raise RcnnError(
            f"{path} has {len(unknown_keys)} keys that AlexNet lacks, such as {', '.join(unknown_keys[:5])}. "
            "Use torchvision's names, such as features.0.weight."
        )
    if not weights:
        raise RcnnError(f"{path} holds none of AlexNet's layers. Choose other backbone.weights.")
    for layer, shape in _ALEXNET_SHAPES.items():
        if weights.keys() & get_layer_keys(layer):
            try:
                validate_layer(weights, LAYER_PREFIXES.get(layer, layer), shape, dtype=np.floating)
            except ValueError as error:
                raise RcnnError(f"{path}: {error}. Use weights of torchvision's AlexNet.") from None
    return weights
