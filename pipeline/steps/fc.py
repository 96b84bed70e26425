"""fc6 or fc7 of one image's regions, from their stored pool5."""

from collections.abc import Callable, Mapping, Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import (
    estimate_proposal_count,
    get_storage_factor,
)
from rcnn.engine.step import Cost, ExternalInput, ModelParts, PerImageStep
from rcnn.stages.backbones.layers import FC_LAYERS
from rcnn.stages.backbones.spec import list_implementation_modules


class FcStep(PerImageStep):
    """Depends on `pool5`, and on the fine-tuned `network`, if any."""

    kind = "fc"
    stage = "features"
    setting_keys = ("svm.layer", "backbone.name", "backbone.engine", "features.storage")
    external_inputs = (ExternalInput.WEIGHTS,)

    def get_implementations(self, settings: Settings) -> list[str]:
        return list_implementation_modules("fc", settings.backbone.name, settings.backbone.engine)

    def prepare(self, context: StepContext) -> Callable[[int], bytes]:
        from rcnn.stages.features import FeatureExtractor
        from rcnn.steps.support.weights import load_fc_weights
        from rcnn.store.feature_file import StoredFeatures, encode_feature_file
        from rcnn.store.hdf5 import read_boxes

        settings = context.settings
        layer = settings.svm.layer

        def load_extractor() -> FeatureExtractor:
            weights = load_fc_weights(settings.backbone, context.inputs, layer)
            return FeatureExtractor(
                weights, settings.backbone, storage=settings.features.storage, device=context.device
            )

        extractor = context.get_or_load((layer, *context.inputs.get("network", ())), load_extractor)

        def process_image(index: int) -> bytes:
            path = context.inputs["pool5"][index]
            features = extractor.extract_layer(
                StoredFeatures(path, "pool5").quantized, layer, jobs=context.jobs
            )
            return encode_feature_file(layer, read_boxes(path), features)

        return process_image

    def validate(self, settings: Settings) -> None:
        from rcnn.steps.support.weight_checks import validate_fc6_input, validate_initial_weights

        if "network" not in self.dependencies:
            validate_initial_weights(settings, required_layers=FC_LAYERS[settings.svm.layer], on_crops=True)
            validate_fc6_input(settings)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        has_proposals = "proposals" in self.dependencies["pool5"].dependencies
        region_count = estimate_proposal_count(settings, samples) if has_proposals else 0
        return Cost(0.13 * region_count, 1500 * region_count * get_storage_factor(settings))

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.steps.support.weights import load_fc_weights

        return (
            {"network": load_fc_weights(settings.backbone, inputs, settings.svm.layer)}
            if self.split == "test"
            else {}
        )
