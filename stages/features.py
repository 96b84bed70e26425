"""Region features of R-CNN: one forward pass of the network per warped region.

    box -> warp -> five convolutional blocks -> pool5 -> fc6 -> fc7

With AlexNet, a 227 x 227 crop gives 256 x 6 x 6 = 9,216 pool5 values, and 4,096 values after the ReLU of fc6
and of fc7. The box regressors use pool5, and the SVMs any of the three. pool5 is stored, so fc6 and fc7 are
a separate pass that starts from the stored, quantized values.
"""

import numpy as np

from rcnn.stages.backbones.interfaces import CropNetwork
from rcnn.stages.backbones.layers import Weights, select_convolution_weights
from rcnn.stages.backbones.spec import Usage, load_network
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from rcnn.stages.ops.quantization import QuantizedFeatures
from rcnn.stages.warp import ImagePyramid, LazyCrops


class FeatureExtractor:
    """Thread-safe. Under `limit_blas_threads()` a call uses `jobs` cores, and `jobs` changes no result."""

    def __init__(
        self, weights: Weights, backbone: BackboneSettings, *, storage: str = "float32", device: str = "cpu"
    ) -> None:
        """`weights` holds the convolutions, fc6 and fc7, or both. `storage` is `features.storage`."""
        self._storage = storage
        usage: Usage = "crops" if select_convolution_weights(weights) else "fc"
        self._network: CropNetwork = load_network(usage, weights, backbone, device=device)

    def extract_pool5(
        self,
        image: np.ndarray,
        boxes: np.ndarray,
        warp: WarpSettings,
        *,
        mirrored: bool = False,
        jobs: int = 1,
    ) -> QuantizedFeatures:
        """Return pool5 of `(n, 4)` boxes in a uint8 RGB image: `(n, C * H * W)`, flattened in that order."""
        crops = LazyCrops(ImagePyramid(image), boxes, warp, mirrored=mirrored)
        return self._network.compute_pool5(crops, storage=self._storage, jobs=jobs)

    def extract_layer(self, pool5: QuantizedFeatures, layer: str, *, jobs: int = 1) -> QuantizedFeatures:
        """Return the `(n, 4096)` features of `layer` "fc6" or "fc7", or `pool5` itself for "pool5"."""
        if layer == "pool5":
            return pool5
        return self._network.compute_fc_features(pool5, layer, storage=self._storage, jobs=jobs)
