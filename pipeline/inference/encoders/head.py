"""The region encoder of Fast R-CNN: RoI pooling, fc6 and fc7."""

from typing import TYPE_CHECKING

from rcnn.config.schema import Settings
from rcnn.engine.step import ModelParts
from rcnn.stages.common.structures import ArrayFeatures, Regions
from rcnn.stages.fast_rcnn import RoiEncoder

if TYPE_CHECKING:
    from rcnn.inference.model import ModelInput


class HeadEncoder:
    uses_feature_map = True

    def __init__(self, parts: ModelParts, settings: Settings, device: str) -> None:
        self._encoder = RoiEncoder(parts["heads"], settings.pool, settings.heads, device=device)

    def __call__(self, inputs: "ModelInput") -> Regions:
        assert inputs.feature_map is not None and inputs.proposals is not None
        fc7 = self._encoder.extract_features(
            inputs.feature_map, inputs.proposals, inputs.width, inputs.height, jobs=inputs.jobs
        )
        return Regions(inputs.proposals, ArrayFeatures(fc7), ArrayFeatures(fc7))
