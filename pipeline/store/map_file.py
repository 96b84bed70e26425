"""One image's feature map in HDF5. It is not compressed: it would shrink little, and is read many times."""

import numpy as np

from rcnn.stages.ops.quantization import quantize
from rcnn.store.hdf5 import read_arrays


def quantize_map(feature_map: np.ndarray, storage: str) -> dict[str, np.ndarray]:
    """Return the datasets `map`, `(H, W, C)`, and `scale`, `(H, W)`, of a float32 `(H, W, C)` map."""
    quantized = quantize(feature_map.reshape(-1, feature_map.shape[2]), storage, signed=True)
    return {
        "map": quantized.codes.reshape(feature_map.shape),
        "scale": quantized.scale.reshape(feature_map.shape[:2]),
    }


def dequantize_map(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return the float32 `(H, W, C)` map from the result of `quantize_map`."""
    return arrays["map"] * arrays["scale"][..., None]


def read_map(path: str) -> np.ndarray:
    """Return the float32 `(H, W, C)` map of an artifact."""
    return dequantize_map(read_arrays(path))
