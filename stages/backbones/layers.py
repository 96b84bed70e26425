"""The layers of torchvision's AlexNet, and the keys of a weights dict. Imports neither numpy nor torch.

Every backbone stores fc6 and fc7 under AlexNet's keys.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rcnn.stages.common.convolution import Convolution
from rcnn.stages.common.errors import RcnnError

if TYPE_CHECKING:
    import numpy as np

# Arrays by key, as in a state dict.
Weights = dict[str, "np.ndarray"]

LAYER_PREFIXES = {
    "conv1": "features.0",
    "conv2": "features.3",
    "conv3": "features.6",
    "conv4": "features.8",
    "conv5": "features.10",
    "fc6": "classifier.1",
    "fc7": "classifier.4",
}
SOFTMAX = "softmax"
# The layers between pool5 and every choice of `svm.layer`.
FC_LAYERS = {"pool5": (), "fc6": ("fc6",), "fc7": ("fc6", "fc7")}
FC_WIDTH = 4096
POOL_SIZE = 3
POOL_STRIDE = 2


CONVOLUTIONS = {
    "conv1": Convolution(3, 64, kernel_size=11, stride=4, padding=2, is_pooled=True),
    "conv2": Convolution(64, 192, kernel_size=5, stride=1, padding=2, is_pooled=True),
    "conv3": Convolution(192, 384, kernel_size=3, stride=1, padding=1, is_pooled=False),
    "conv4": Convolution(384, 256, kernel_size=3, stride=1, padding=1, is_pooled=False),
    "conv5": Convolution(256, 256, kernel_size=3, stride=1, padding=1, is_pooled=True),
}


def compute_alexnet_pool5_length(crop_size: int) -> int:
    """Return the length of AlexNet's pool5: 9,216 for a `crop_size` of 227."""
    size = crop_size
    for layer in CONVOLUTIONS.values():
        size = (size + 2 * layer.padding - layer.kernel_size) // layer.stride + 1
        if layer.is_pooled:
            size = (size - POOL_SIZE) // POOL_STRIDE + 1
    return CONVOLUTIONS["conv5"].out_channels * size**2


def get_layer_keys(layer: str) -> tuple[str, str]:
    """Return the keys of the weight and the bias of a layer such as "conv1", "fc7" or "softmax"."""
    prefix = LAYER_PREFIXES.get(layer, layer)
    return f"{prefix}.weight", f"{prefix}.bias"


def get_layer_arrays(weights: Weights, layer: str) -> tuple["np.ndarray", "np.ndarray"]:
    """Return the weight and the bias of `layer`."""
    weight_key, bias_key = get_layer_keys(layer)
    return weights[weight_key], weights[bias_key]


HEAD_KEYS = (*get_layer_keys("fc6"), *get_layer_keys("fc7"), *get_layer_keys(SOFTMAX))


def select_convolution_weights(weights: Weights) -> Weights:
    """Return the arrays of any backbone up to pool5: all but fc6, fc7 and the softmax layer."""
    return {key: array for key, array in weights.items() if key not in HEAD_KEYS}


def select_fc_weights(weights: Weights, last_layer: str) -> Weights:
    """Return the arrays after pool5 up to `last_layer`. Raises `RcnnError` if a layer is missing."""
    require_layers(weights, FC_LAYERS[last_layer])
    return {key: weights[key] for layer in FC_LAYERS[last_layer] for key in get_layer_keys(layer)}


def list_layers(keys: Iterable[str]) -> list[str]:
    """Return those of conv1 to fc7 that have a weight and a bias among `keys`, in forward order."""
    key_set = set(keys)
    return [layer for layer in LAYER_PREFIXES if key_set.issuperset(get_layer_keys(layer))]


def require_layers(keys: Iterable[str], layers: Iterable[str]) -> None:
    """Raise `RcnnError` unless `keys` covers all `layers`."""
    available_layers = list_layers(keys)
    if missing := [layer for layer in layers if layer not in available_layers]:
        raise RcnnError(
            f"The network's weights lack {', '.join(missing)}. Fine-tune the missing layers (finetune.steps "
            "above 0, and finetune.frozen below any missing convolution), or choose other backbone.weights."
        )


def require_fc6_input_length(fc6_input_length: int, pool5_length: int) -> None:
    """Raise `RcnnError` unless fc6 takes as many values as pool5 has."""
    if fc6_input_length != pool5_length:
        raise RcnnError(
            f"fc6 takes {fc6_input_length:,} values, but pool5 has {pool5_length:,} with these settings. "
            "AlexNet's fc6 needs warp.size=227 or pool.grid=6, and VGG16's 224 or 7, with all channels and "
            "no pool.context. Set those, or use weights without fc6."
        )
