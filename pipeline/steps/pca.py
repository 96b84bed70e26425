"""The principal components of the training images' feature maps."""

import math
from collections.abc import Mapping, Sequence

from rcnn.config.schema import Settings
from rcnn.engine.context import StepContext
from rcnn.engine.step import ModelParts, Step

MAX_IMAGE_COUNT = 200


class PcaStep(Step):
    """Depends on `map`."""

    kind = "basis"
    stage = "features"
    setting_keys = ("pool.channels",)

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages.ops.pca import fit_pca
        from rcnn.store.hdf5 import encode_hdf5
        from rcnn.store.map_file import read_map

        paths = context.inputs["map"]
        feature_maps = map(read_map, paths[:: math.ceil(len(paths) / MAX_IMAGE_COUNT)])
        return encode_hdf5(vars(fit_pca(feature_maps, component_count=context.settings.pool.channels)))

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.store.hdf5 import read_arrays

        return {"basis": read_arrays(paths[0])}
