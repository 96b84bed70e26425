"""Shape checks of stored weights, without PyTorch. The compiled kernels check no bounds.

Every `ValueError` starts with the key of the invalid array.
"""

from collections.abc import Iterator

import numpy as np

from rcnn.stages.backbones.layers import CONVOLUTIONS, FC_LAYERS, FC_WIDTH, LAYER_PREFIXES, Weights
from rcnn.stages.backbones.spec import ALEXNET, DINOV2_PATTERN, get_backbone_spec

# None matches any positive length.
Shape = tuple[int | None, ...]


def validate_array(arrays: Weights, key: str, shape: Shape, *, dtype: type = np.float32) -> tuple[int, ...]:
    """Check that `arrays[key]` exists with `shape` and a subtype of `dtype`, and return its shape."""
    if key not in arrays:
        raise ValueError(f"{key} is missing")
    array = arrays[key]
    lengths = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or not array.size or any(n not in (None, m) for n, m in lengths):
        raise ValueError(f"{key} has the shape {array.shape}, expected {str(shape).replace('None', 'n')}")
    if not np.issubdtype(array.dtype, dtype):
        raise ValueError(f"{key} has the dtype {array.dtype}, expected {dtype.__name__}")
    return array.shape


def validate_layer(
    arrays: Weights, prefix: str, weight_shape: Shape, *, dtype: type = np.float32
) -> tuple[int, ...]:
    """Check `PREFIX.weight` and `PREFIX.bias`, and return the shape of the weight."""
    shape = validate_array(arrays, f"{prefix}.weight", weight_shape, dtype=dtype)
    validate_array(arrays, f"{prefix}.bias", shape[:1], dtype=dtype)
    return shape


def validate_convolution_weights(name: str, weights: Weights, *, allow_missing: bool = False) -> None:
    """Check the arrays up to pool5 of AlexNet or DINOv2. Other backbones are checked when loaded."""
    for key, shape in _list_shapes(name):
        if key in weights or not allow_missing:
            validate_array(weights, key, shape)


def validate_fc_weights(weights: Weights, last_layer: str, pool5_length: int) -> int:
    """Check the layers after pool5 up to `last_layer`, and return the length of its features."""
    length = pool5_length
    for layer in FC_LAYERS[last_layer]:
        length, _ = validate_layer(weights, LAYER_PREFIXES[layer], (FC_WIDTH, length))
    return length


def _list_shapes(name: str) -> Iterator[tuple[str, Shape]]:
    layers: dict[str, Shape] = {}
    if name == ALEXNET:
        layers = {LAYER_PREFIXES[layer]: shape.weight_shape for layer, shape in CONVOLUTIONS.items()}
    elif match := DINOV2_PATTERN.fullmatch(name):
        width = get_backbone_spec(name).map_channel_count or 0
        yield "cls_token", (1, 1, width)
        yield "pos_embed", (1, 37 * 37 + (0 if match["registers"] else 1), width)
        if match["registers"]:
            yield "reg_token", (1, 4, width)
        layers = {"patch_embed.proj": (width, 3, 14, 14), "norm": (width,)}
        for index in range(24 if match["size"] == "large" else 12):
            block = f"blocks.{index}"
            yield f"{block}.ls1.gamma", (width,)
            yield f"{block}.ls2.gamma", (width,)
            layers |= {
                f"{block}.norm1": (width,),
                f"{block}.attn.qkv": (3 * width, width),
                f"{block}.attn.proj": (width, width),
                f"{block}.norm2": (width,),
                f"{block}.mlp.fc1": (4 * width, width),
                f"{block}.mlp.fc2": (width, 4 * width),
            }
    for prefix, shape in layers.items():
        yield f"{prefix}.weight", shape
        yield f"{prefix}.bias", shape[:1]
