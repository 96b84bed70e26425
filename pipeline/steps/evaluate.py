"""The detections in the evaluation split, and their metrics with and without box regression."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import InputPaths, StepContext
from rcnn.engine.costs import estimate_proposal_count
from rcnn.engine.step import Cost, ExternalInput, ModelParts, Step
from rcnn.inference.encoders import REGION_ENCODERS
from rcnn.stages.common.component import name_image_in_errors

if TYPE_CHECKING:
    import numpy as np

    from rcnn.inference.model import ModelInput
    from rcnn.stages.common.structures import Detections, Regions

# The dependencies that the classifier's input features are computed from.
_FEATURE_DEPENDENCIES = ("pool5", "features", "proposals", "map", "basis", "heads")


class EvaluateStep(Step):
    """Runs the `Model` from the cached results of its backbone and proposer.

    It depends either on `pool5` and `features`, or on `proposals`, `map` and the encoder's weights in `basis`
    or `heads`. The predictor's weights are in `svm` and `regress`, or else in `heads`.
    """

    kind = "evaluate"
    stage = "evaluate"
    external_inputs = (ExternalInput.LABELS, ExternalInput.CLASSES)

    def __init__(self, encoder: str, **dependencies: Step) -> None:
        """`encoder` is a name in `REGION_ENCODERS`."""
        super().__init__(None, split="test", stage=None, overrides=None, **dependencies)
        self.encoder = encoder
        self.setting_keys = (
            ("detect", "pool", "heads.pooling") if "map" in dependencies else ("detect", "svm.layer")
        )
        if "svm" in dependencies:  # A plugin's own estimator class computes the scores.
            self.setting_keys += ("svm.classifier", "regress.method")

    def get_implementations(self, settings: Settings) -> list[str]:
        return [REGION_ENCODERS.get_module_name(self.encoder)] if "map" in self.dependencies else []

    def run(self, context: StepContext) -> bytes:
        from rcnn.datasets.ground_truth import create_ground_truth
        from rcnn.stages.common.structures import concatenate_detections
        from rcnn.stages.evaluate import compute_pr_curves, evaluate_with_and_without_regression
        from rcnn.store.hdf5 import encode_hdf5

        context.progress.total = len(context.samples)
        shards = context.map_shards(self.detect_in_images, range(len(context.samples)))
        regressed, unregressed = zip(*(variants for shard in shards for variants in shard), strict=True)
        truths = [create_ground_truth(sample, context.classes) for sample in context.samples]
        metrics = evaluate_with_and_without_regression(regressed, unregressed, truths, context.classes)
        detections, image_indices = concatenate_detections(regressed)
        return encode_hdf5(
            {
                "detections": vars(detections) | {"photos": image_indices},
                "curves": compute_pr_curves(regressed, truths),
                "curves_without_regression": compute_pr_curves(unregressed, truths),
            },
            summary=metrics,
            classes=context.classes,
        )

    def detect_in_images(self, context: StepContext, indices: Sequence[int]) -> "list[list[Detections]]":
        """Return each image's detections with and without box regression."""
        from rcnn.inference.model import Model, create_predictor
        from rcnn.stages.common.threads import thread_map

        settings = context.settings
        paths = context.inputs
        model = Model(
            encoder=self._load_encoder(paths, settings, context.device),
            predictor=create_predictor(_read_predictor_parts(paths), settings),
        )

        def detect(index: int) -> "list[Detections]":
            sample = context.samples[index]
            inputs = _read_model_input(sample, index, paths, settings)
            context.progress.update()
            with name_image_in_errors(sample.path):
                return model.detect_for_evaluation(inputs)

        return list(thread_map(detect, indices, context.jobs))

    def get_feature_dependencies(self) -> dict[str, Step]:
        """Return the dependencies whose artifacts `load_features` reads."""
        return {name: step for name, step in self.dependencies.items() if name in _FEATURE_DEPENDENCIES}

    def load_features(
        self, sample: Sample, paths: InputPaths, settings: Settings, device: str
    ) -> "np.ndarray":
        """Return the classifier's float32 `(n, d)` input. `paths` are the artifacts of `sample` alone."""
        import numpy as np

        inputs = _read_model_input(sample, 0, paths, settings)
        encoder = self._load_encoder(paths, settings, device)
        regions = encoder(inputs) if encoder else inputs.regions
        assert regions
        return regions.classifier_features.read_rows(np.arange(len(regions.boxes)))

    def _load_encoder(
        self, paths: InputPaths, settings: Settings, device: str
    ) -> "Callable[[ModelInput], Regions] | None":
        """Return None if the regions' features are cached."""
        from rcnn.store.hdf5 import read_arrays

        if "map" not in paths:
            return None
        if "heads" in paths:
            parts = {"heads": read_arrays(paths["heads"][0], "heads")}
        else:
            parts = {"basis": read_arrays(paths["basis"][0])}
        return REGION_ENCODERS.load(self.encoder)(parts, settings, device)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        gflop_per_region = 0.002 if "map" in self.dependencies else 0.008
        return Cost(gflop_per_region * estimate_proposal_count(settings, samples))


def _read_model_input(sample: Sample, index: int, paths: InputPaths, settings: Settings) -> "ModelInput":
    """Return the cached results of the image at `index` in `paths`."""
    from rcnn.inference.model import ModelInput
    from rcnn.stages.common.structures import Regions
    from rcnn.store.feature_file import StoredFeatures
    from rcnn.store.hdf5 import read_boxes
    from rcnn.store.map_file import read_map

    inputs = ModelInput(sample.width, sample.height)
    if "map" in paths:
        inputs.feature_map = read_map(paths["map"][index])
        inputs.proposals = read_boxes(paths["proposals"][index])
    else:
        pool5 = StoredFeatures(paths["pool5"][index], "pool5")
        layer = settings.svm.layer
        features = pool5 if layer == "pool5" else StoredFeatures(paths["features"][index], layer)
        inputs.regions = Regions(read_boxes(paths["pool5"][index]), features, pool5)
    return inputs


def _read_predictor_parts(paths: InputPaths) -> ModelParts:
    from rcnn.store.hdf5 import read_arrays

    if "heads" in paths:
        return {part: read_arrays(paths["heads"][0], part) for part in ("classifier", "regressor")}
    return {
        "classifier": read_arrays(paths["svm"][0], "classifier"),
        "regressor": read_arrays(paths["regress"][0], "regressor"),
    }
