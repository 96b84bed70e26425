"""The region encoder that pools principal components of the feature map, with no trained network."""

from typing import TYPE_CHECKING

import numpy as np

from rcnn.config.schema import Settings
from rcnn.engine.step import ModelParts
from rcnn.stages.common.structures import RegionFeatures, Regions
from rcnn.stages.ops.pca import PcaProjection
from rcnn.stages.ops.roi_pooling import pool_regions

if TYPE_CHECKING:
    from rcnn.inference.model import ModelInput


class PooledEncoder:
    uses_feature_map = True

    def __init__(self, parts: ModelParts, settings: Settings, device: str) -> None:
        self._projection = PcaProjection(**parts["basis"])
        self._settings = settings.pool

    def __call__(self, inputs: "ModelInput") -> Regions:
        assert inputs.feature_map is not None and inputs.proposals is not None
        features = self.pool(inputs.feature_map, inputs.proposals, inputs.width, inputs.height)
        return Regions(inputs.proposals, features, features)

    def pool(self, feature_map: np.ndarray, boxes: np.ndarray, width: int, height: int) -> RegionFeatures:
        """Return the features of `(n, 4)` boxes in a `width x height` image with this `(H, W, C)` map."""
        return pool_regions(feature_map, boxes, width, height, self._projection, self._settings)
