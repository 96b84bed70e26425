"""The model that `evaluate`, `detect` and `explain` run: proposer, region encoder and predictor."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from rcnn.config.schema import Settings
from rcnn.stages.common.component import ComponentRegistry
from rcnn.stages.common.components import CLASSIFIERS, REGRESSORS
from rcnn.stages.common.structures import Detections, Regions
from rcnn.stages.ops.classifier import Classifier
from rcnn.stages.ops.nonlinear import NonlinearClassifier, NonlinearRegressor, split_stored_arrays
from rcnn.stages.ops.regressor import Regressor
from rcnn.stages.postprocess import Predictions, Predictor

if TYPE_CHECKING:
    from rcnn.datasets.images.decoding import DecodedImage
    from rcnn.engine.step import ModelParts


@dataclass
class ModelInput:
    """One image of `width` x `height` pixels, and its intermediate results.

    `Model.predict` computes the results that are None, and stores them here. So evaluation passes cached
    results in place of the image, and `explain` reads them afterwards.
    """

    width: int
    height: int
    _: KW_ONLY
    jobs: int = 1
    image: "DecodedImage | None" = None
    # float32 `(H, W, C)`.
    feature_map: np.ndarray | None = None
    # float32 `(n, 4)` in pixels of the original image, in descending rank.
    proposals: np.ndarray | None = None
    regions: Regions | None = None


@dataclass(frozen=True, kw_only=True)
class Model:
    """A component is None if the model does not need it, or if every input already has its result."""

    backbone: Callable[[ModelInput], np.ndarray] | None = None
    proposer: Callable[[ModelInput], np.ndarray] | None = None
    encoder: Callable[[ModelInput], Regions] | None = None
    predictor: Predictor

    def predict(self, inputs: ModelInput) -> Predictions:
        """Return the class scores and box deltas of one image's regions."""
        if inputs.feature_map is None and self.backbone:
            inputs.feature_map = self.backbone(inputs)
        if inputs.proposals is None and self.proposer:
            inputs.proposals = self.proposer(inputs)
        if inputs.regions is None:
            assert self.encoder
            inputs.regions = self.encoder(inputs)
        return self.predictor.predict(inputs.regions)

    def detect(self, inputs: ModelInput, *, score_threshold: float) -> Detections:
        """Return all detections that reach `score_threshold`, and each class's best ones below it."""
        predictions = self.predict(inputs)
        return self.predictor.postprocess(
            predictions, inputs.width, inputs.height, score_threshold=score_threshold
        )

    def detect_for_evaluation(self, inputs: ModelInput) -> list[Detections]:
        """Return the detections with box regression, and those without it."""
        predictions = self.predict(inputs)
        return [
            self.predictor.postprocess(
                predictions, inputs.width, inputs.height, apply_regression=apply_regression
            )
            for apply_regression in (True, False)
        ]


def create_predictor(parts: "ModelParts", settings: Settings) -> Predictor:
    """Return the predictor of the parts `classifier` and `regressor`."""

    def create_part(registry: ComponentRegistry, linear_class: type, nonlinear_class: type) -> Any:
        arrays, stored = split_stored_arrays(parts[registry.kind])
        if not stored.archives:
            return linear_class(**arrays)
        # By reference, which keeps scikit-learn and skops out of the fingerprint of other evaluations.
        load_estimators = resolve_name("rcnn.inference.stored_estimators:load_estimators")
        return nonlinear_class(**arrays, estimators=load_estimators(stored, registry, settings))

    classifier = create_part(CLASSIFIERS, Classifier, NonlinearClassifier)
    return Predictor(classifier, create_part(REGRESSORS, Regressor, NonlinearRegressor), settings.detect)
