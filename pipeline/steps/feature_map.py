"""One image's feature map."""

from collections.abc import Callable, Mapping, Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import get_area_factor, get_storage_factor
from rcnn.engine.step import Cost, ExternalInput, ModelParts, PerImageStep
from rcnn.stages.backbones.spec import get_backbone_spec, list_implementation_modules


class FeatureMapStep(PerImageStep):
    """Depends on `backbone`, and on the `network` that trained its later blocks, if any."""

    kind = "map"
    stage = "features"
    setting_keys = ("features", "backbone.name", "backbone.engine")
    external_inputs = (ExternalInput.IMAGES, ExternalInput.WEIGHTS)

    def get_implementations(self, settings: Settings) -> list[str]:
        return list_implementation_modules("maps", settings.backbone.name, settings.backbone.engine)

    def prepare(self, context: StepContext) -> Callable[[int], bytes]:
        from rcnn.datasets.images.decoding import read_image
        from rcnn.stages.feature_maps import FeatureMapExtractor
        from rcnn.steps.support.weights import load_pinned_weights
        from rcnn.store.hdf5 import encode_hdf5, read_arrays
        from rcnn.store.map_file import quantize_map

        settings = context.settings
        network_paths = context.inputs.get("network", ())

        def load_extractor() -> FeatureMapExtractor:
            trained_weights = read_arrays(network_paths[0], "backbone") if network_paths else {}
            return FeatureMapExtractor(
                load_pinned_weights(context) | trained_weights, settings.backbone, device=context.device
            )

        extractor = context.get_or_load((self.kind, *network_paths), load_extractor)

        def process_image(index: int) -> bytes:
            image = read_image(context.samples[index].path)
            feature_map = extractor.extract(image.pixels, settings.features, jobs=context.jobs)
            return encode_hdf5(quantize_map(feature_map, settings.features.storage))

        return process_image

    def validate(self, settings: Settings) -> None:
        from rcnn.steps.support.weight_checks import validate_initial_weights

        validate_initial_weights(settings)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        # DINOv2-small takes 50 GFLOP and 360 kB per image at the default size.
        area = get_area_factor(settings)
        return Cost(
            len(samples) * 50 * area**1.4, len(samples) * 360_000 * area * get_storage_factor(settings)
        )

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.stages.backbones.weights import add_reference_output
        from rcnn.steps.support.weights import load_initial_weights
        from rcnn.store.hdf5 import read_arrays

        if self.split != "test" or not get_backbone_spec(settings.backbone.name).has_computed_weights:
            return {}
        trained_weights = read_arrays(inputs["network"][0], "backbone") if "network" in inputs else {}
        weights = load_initial_weights(settings.backbone, inputs) | trained_weights
        return {"backbone": add_reference_output(settings.backbone.name, weights)}
