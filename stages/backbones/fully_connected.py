"""Linear layers that are created from arrays, and fc6 and fc7."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from rcnn.stages.backbones.layers import FC_LAYERS, LAYER_PREFIXES, Weights, require_fc6_input_length
from rcnn.stages.common.devices import as_tensor


def initialize_linear(name: str, shape: tuple[int, int], rng: np.random.Generator, *, std: float) -> Weights:
    """Return a Gaussian `NAME.weight` of `shape` `(outputs, inputs)`, and a zero `NAME.bias`."""
    weight = np.float32(std) * rng.standard_normal(shape, np.float32)
    return {f"{name}.weight": weight, f"{name}.bias": np.zeros(shape[0], np.float32)}


class ArrayLinear(nn.Linear):
    """An `nn.Linear` that shares memory with the arrays `NAME.weight` and `NAME.bias` of `weights`."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(*reversed(weights[f"{name}.weight"].shape))
        self.weight = nn.Parameter(as_tensor(weights[f"{name}.weight"]))
        self.bias = nn.Parameter(as_tensor(weights[f"{name}.bias"]))

    def reset_parameters(self) -> None:
        """Skip the random initialization, which takes time and advances PyTorch's global generator."""


class FullyConnectedLayers(nn.ModuleDict):
    """The linear layers "fc6" and "fc7", both followed by a ReLU and optional dropout."""

    def __init__(self, weights: Weights) -> None:
        """Load those of the two that `weights` has, under their names or under AlexNet's keys."""
        super().__init__()
        for layer in FC_LAYERS["fc7"]:
            for prefix in (layer, LAYER_PREFIXES[layer]):
                if f"{prefix}.weight" in weights:
                    self[layer] = ArrayLinear(weights, prefix)

    def forward(
        self,
        features: Tensor,
        *,
        last_layer: str = "fc7",
        dropout: Callable[[Tensor], Tensor] = lambda features: features,
    ) -> Tensor:
        """Map `(n, pool5_length)` features to the `(n, width)` output of `last_layer`."""
        require_fc6_input_length(self.get_parameter("fc6.weight").shape[1], features.shape[1])
        for layer in FC_LAYERS[last_layer]:
            features = dropout(self[layer](features).relu_())
        return features
