"""The interfaces of a backbone's implementations. All are thread-safe."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from rcnn.stages.ops.quantization import QuantizedFeatures
    from rcnn.stages.warp import LazyCrops


class CropNetwork(Protocol):
    """A backbone with fc6 and fc7, applied to crops. `storage` is the argument of `quantize`."""

    def compute_pool5(self, crops: "LazyCrops", *, storage: str, jobs: int) -> "QuantizedFeatures":
        """Return `(n, C * H * W)` features, flattened in that order."""

    def compute_fc_features(
        self, pool5: "QuantizedFeatures", layer: str, *, storage: str, jobs: int
    ) -> "QuantizedFeatures":
        """Return the `(n, 4096)` features after the ReLU of `layer`: "fc6" or "fc7"."""

    def compute_activations(self, crops: np.ndarray, *, block_count: int) -> np.ndarray:
        """Return the float32 `(n, H, W, C)` output of the first blocks of a splittable backbone."""


class MapNetwork(Protocol):
    """A backbone, applied to whole images. One position of its map covers `stride` x `stride` pixels."""

    stride: int

    def compute_feature_map(self, image: np.ndarray, *, jobs: int) -> np.ndarray:
        """Return the float32 `(H, W, C)` map of a normalized `(H * stride, W * stride, 3)` image."""
