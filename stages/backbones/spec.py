"""The properties of a backbone by name, and the choice of its implementation.

Imports neither numpy nor torch. Implementations are loaded through a registry, so that a fingerprint covers
only those of `list_implementation_modules`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from rcnn.stages.backbones.layers import (
    CONVOLUTIONS,
    LAYER_PREFIXES,
    Weights,
    compute_alexnet_pool5_length,
    list_layers,
)
from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.registry import Registry
from rcnn.stages.common.settings import BackboneSettings

ALEXNET = "alexnet"
VGG16 = "vgg16"
DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
# torchvision's VGG16, as timm publishes it.
VGG16_REPOSITORY = "timm/vgg16.tv_in1k"
WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
DINOV2_PATTERN = re.compile(
    r"timm/vit_(?P<size>small|base|large)_patch14_(?P<registers>reg4_)?dinov2(\.lvd142m)?"
)
_DINOV2_WIDTHS = {"small": 384, "base": 768, "large": 1024}
# Every backbone is divided into this many blocks, of which `finetune.frozen` freezes the first.
BLOCK_COUNT = 5
PLUGIN_ADVICE = "If it is a plugin, load it with --plugin FILE, or by running its code in Python."

# What a network computes: pool5 and above from crops, only fc6 and fc7 from pool5, or whole-image maps.
Usage = Literal["crops", "fc", "maps"]

_IMPLEMENTATIONS = Registry[Any]()
_IMPLEMENTATIONS.register("torch_crops", "rcnn.stages.backbones.torch_crops:TorchCropNetwork")
_IMPLEMENTATIONS.register("torch_maps", "rcnn.stages.backbones.torch_maps:TorchMapNetwork")
_IMPLEMENTATIONS.register("winograd", "rcnn.stages.backbones.winograd_alexnet:WinogradAlexNet")
_IMPLEMENTATIONS.register("dinov2", "rcnn.stages.backbones.dinov2:Dinov2")


class BackboneSpec(NamedTuple):
    """What is known about a backbone without loading it. The defaults describe an arbitrary timm model."""

    # Defaults of the preset `classic`, by settings key.
    crop_defaults: Mapping[str, Any] = {"warp.size": 224, "finetune.steps": 0, "svm.layer": "pool5"}
    # CPU time per crop by engine, relative to AlexNet on the fast engine. The default is ResNet-50's.
    relative_cost: Mapping[str, float] = {"fast": 30, "plain": 30}
    map_channel_count: int | None = None
    # The length of pool5 for a crop size, or None if only the loaded network knows it.
    compute_pool5_length: Callable[[int], int | None] = lambda _: None
    # Only convolutions, ReLUs and pooling: the features are non-negative, and float16 is accurate enough.
    is_relu_convnet: bool = False
    # The blocks are `CONVOLUTIONS`, which can run separately, and can be missing from a weights file.
    is_splittable: bool = False
    # The user's code computes the initial weights, which can differ between calls. So they must be stored.
    has_computed_weights: bool = False
    # The torch-free implementation of the fast engine on the CPU, by usage.
    cpu_kernels: Mapping[Usage, str] = {}


_SPECS = {
    ALEXNET: BackboneSpec(
        crop_defaults={},
        relative_cost={"fast": 1, "plain": 4},
        map_channel_count=256,
        compute_pool5_length=compute_alexnet_pool5_length,
        is_relu_convnet=True,
        is_splittable=True,
        cpu_kernels={"crops": "winograd"},
    ),
    VGG16: BackboneSpec(
        crop_defaults={"warp.size": 224},
        relative_cost={"fast": 90, "plain": 90},
        map_channel_count=512,
        compute_pool5_length=lambda crop_size: 512 * (crop_size // 32) ** 2,
        is_relu_convnet=True,
    ),
}


def get_plugin(name: str) -> Component | None:
    """Return the value of `backbone.name` if it is a plugin."""
    return name if isinstance(name, Component) and name.is_plugin else None


def get_backbone_spec(name: str) -> BackboneSpec:
    """Return the specification of a normalized backbone name."""
    if get_plugin(name):
        return BackboneSpec(has_computed_weights=True)
    if match := DINOV2_PATTERN.fullmatch(name):
        return BackboneSpec(map_channel_count=_DINOV2_WIDTHS[match["size"]], cpu_kernels={"maps": "dinov2"})
    return _SPECS.get(name, BackboneSpec())


def normalize_backbone_name(name: str) -> str:
    """Return `alexnet`, `vgg16`, or `timm/ARCHITECTURE` with an optional `.TAG` that selects the weights."""
    model_name = re.sub(r"^(hf[-_]hub:)?(timm/)?", "", name.strip().lower())
    is_file = model_name.endswith(WEIGHTS_SUFFIXES)
    if is_file or not re.fullmatch(r"\w+(\.[\w-]+)?", model_name):
        raise RcnnError(
            f"backbone.name is {name!r}, but must be alexnet, vgg16 or a model of timm, such as "
            "timm/resnet18.a1_in1k. For a file, name its architecture here and the file in backbone.weights. "
            f"{PLUGIN_ADVICE}"
        )
    if f"timm/{model_name}" == VGG16_REPOSITORY:
        return VGG16
    return model_name if model_name in _SPECS else f"timm/{model_name}"


def list_missing_layers(name: str, keys: Iterable[str]) -> list[str]:
    """Return those of conv1 to fc7 that weights with these `keys` lack, and fine-tuning can initialize."""
    available_layers = list_layers(keys)
    if not get_backbone_spec(name).is_splittable:
        available_layers += CONVOLUTIONS
    return [layer for layer in LAYER_PREFIXES if layer not in available_layers]


def list_implementation_modules(usage: Usage, name: str, engine: str) -> list[str]:
    """Return the names of the modules that `load_network` can import for this backbone, on any device."""
    implementations = {_select_implementation(usage, name, engine, device) for device in ("cpu", "cuda")}
    return sorted(map(_IMPLEMENTATIONS.get_module_name, implementations))


def load_network(usage: Usage, weights: Weights, backbone: BackboneSettings, *, device: str) -> Any:
    """Return a `MapNetwork` for the usage "maps", else a `CropNetwork`.

    The fast engine is a kernel on the CPU, and float16 on a GPU, where the backbone supports those.
    """
    implementation = _select_implementation(usage, backbone.name, backbone.engine, device)
    name = ALEXNET if usage == "fc" else backbone.name
    return _IMPLEMENTATIONS.load(implementation)(weights, name=name, engine=backbone.engine, device=device)


def _select_implementation(usage: Usage, name: str, engine: str, device: str) -> str:
    if usage == "fc":  # fc6 and fc7 are the same in every backbone.
        return _select_implementation("crops", ALEXNET, engine, device)
    kernels = get_backbone_spec(name).cpu_kernels if engine == "fast" and device == "cpu" else {}
    return kernels.get(usage, f"torch_{usage}")
