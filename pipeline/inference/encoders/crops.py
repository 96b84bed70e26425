"""The region encoder of R-CNN: one forward pass per warped crop."""

from typing import TYPE_CHECKING

import numpy as np

from rcnn.config.schema import Settings
from rcnn.datasets.images.decoding import DecodedImage, get_box_scale
from rcnn.engine.step import ModelParts
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.structures import Regions
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.quantization import QuantizedFeatures

if TYPE_CHECKING:
    from rcnn.inference.model import ModelInput


class CropEncoder:
    """Quantizes the features as the cache does, so that a model file and its cached run agree."""

    uses_feature_map = False

    def __init__(self, parts: ModelParts, settings: Settings, device: str) -> None:
        self.extractor = FeatureExtractor(
            parts["network"], settings.backbone, storage=settings.features.storage, device=device
        )
        self._parts = parts
        self._settings = settings

    def __call__(self, inputs: "ModelInput") -> Regions:
        assert inputs.image and inputs.proposals is not None
        pool5 = self.extract_pool5(inputs.image, inputs.proposals, jobs=inputs.jobs)
        if pool5.codes.shape[1] != self._parts["regressor"]["weights"].shape[2]:
            raise RcnnError("The model is corrupt: its regressor does not fit its backbone's pool5.")
        features = self.extractor.extract_layer(pool5, self._settings.svm.layer, jobs=inputs.jobs)
        return Regions(inputs.proposals, features, pool5)

    def extract_pool5(
        self, image: DecodedImage, boxes: np.ndarray, *, mirrored: bool = False, jobs: int
    ) -> QuantizedFeatures:
        """Return pool5 of `(n, 4)` boxes in pixels of the original image."""
        boxes = boxes / get_box_scale(image.width, image.height)
        return self.extractor.extract_pool5(
            image.pixels, boxes, self._settings.warp, mirrored=mirrored, jobs=jobs
        )
