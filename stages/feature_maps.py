"""Feature maps: one forward pass of the backbone over the whole image, shared by all of its regions.

The image is resized to a bounded size whose sides are multiples of the backbone's stride. The positions of
the map then tile the image exactly, so a box converts to map coordinates by scaling alone.
"""

import cv2
import numpy as np

from rcnn.stages.backbones.interfaces import MapNetwork
from rcnn.stages.backbones.layers import Weights
from rcnn.stages.backbones.spec import load_network
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.settings import DEFAULT_IMAGE_SIZE, BackboneSettings, FeatureSettings

# The default short side, relative to the long side: a square image then costs about as much as a 4:3 one.
_SHORT_SIDE_FRACTION = 8 / 9
_MIN_MAP_SIDE = 2


def compute_resize_scale(width: int, height: int, settings: FeatureSettings) -> float:
    """Return the factor from the pixels of a `width x height` image to those of the backbone's input."""
    long_side = settings.size or DEFAULT_IMAGE_SIZE
    short_side = settings.short_side or _SHORT_SIDE_FRACTION * long_side
    return min(long_side / max(width, height), short_side / min(width, height))


def preprocess_image(image: np.ndarray, stride: int, settings: FeatureSettings) -> np.ndarray:
    """Resize a uint8 RGB image to multiples of `stride`, and return it as normalized float32 `(H, W, 3)`."""
    height, width = image.shape[:2]
    scale = compute_resize_scale(width, height, settings)
    size = [max(_MIN_MAP_SIDE, round(side * scale / stride)) * stride for side in (width, height)]
    resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.9 else cv2.INTER_LINEAR)
    return (resized * np.float32(1 / 255) - IMAGENET_MEAN) / IMAGENET_STD


class FeatureMapExtractor:
    """Thread-safe. Under `limit_blas_threads()` a call uses `jobs` cores."""

    def __init__(self, weights: Weights, backbone: BackboneSettings, *, device: str = "cpu") -> None:
        self._network: MapNetwork = load_network("maps", weights, backbone, device=device)

    def extract(self, image: np.ndarray, settings: FeatureSettings, *, jobs: int = 1) -> np.ndarray:
        """Return the float32 `(H, W, C)` feature map of a uint8 RGB image."""
        network_input = preprocess_image(image, self._network.stride, settings)
        return self._network.compute_feature_map(network_input, jobs=jobs)
