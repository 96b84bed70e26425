"""The box regressors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import estimate_proposal_count
from rcnn.engine.step import Cost, ExternalInput, ModelParts, Step
from rcnn.inference.encoders import REGION_ENCODERS
from rcnn.stages.common.components import REGRESSORS
from rcnn.steps.support.estimator_plugins import ESTIMATOR_TRAINERS, map_shards_with_plugin

if TYPE_CHECKING:
    import numpy as np

    from rcnn.stages.ops.regressor import Regressor


class RegressStep(Step):
    """Depends on the inputs of `load_labeled_regions`."""

    kind = "regress"
    stage = "regress"
    setting_keys: tuple[str, ...] = ("regress",)
    external_inputs = (ExternalInput.LABELS, ExternalInput.CLASSES)
    requires_objects = True

    def extend_declarations(self) -> None:
        if "map" in self.dependencies:
            self.setting_keys += ("pool",)

    def get_implementations(self, settings: Settings) -> list[str]:
        modules = [REGION_ENCODERS.get_module_name("pooled")] if "map" in self.dependencies else []
        if REGRESSORS.get(settings.regress.method).is_plugin:
            modules.append(ESTIMATOR_TRAINERS.get_module_name("regressor"))
        return modules

    def validate(self, settings: Settings) -> None:
        if (plugin := REGRESSORS.get(settings.regress.method)).is_plugin:
            from rcnn.stages.training.estimator_validation import validate_estimator_plugin

            validate_estimator_plugin(plugin)

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages.ops.nonlinear import StoredEstimators
        from rcnn.stages.regress import concatenate_regressors, count_progress_steps
        from rcnn.store.hdf5 import encode_hdf5

        context.progress.total = count_progress_steps(len(context.samples))
        labels = range(len(context.classes))
        plugin = REGRESSORS.get(context.settings.regress.method)
        if plugin.is_plugin:
            shards = map_shards_with_plugin(context, train_shard, labels, plugin)
        else:
            shards = context.map_shards(train_shard, labels)
        regressor = concatenate_regressors([regressor for regressor, _ in shards])
        archives = {label: archive for _, archives in shards for label, archive in archives.items()}
        summary = {"classes": int(regressor.weights.any(axis=(1, 2)).sum()) + len(archives)}
        arrays = vars(regressor) | StoredEstimators(plugin, archives).to_arrays()
        return encode_hdf5({"regressor": arrays}, summary=summary, classes=context.classes)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        gflop_per_region = 0.001 if "map" in self.dependencies else 0.004
        return Cost(gflop_per_region * estimate_proposal_count(settings, samples))

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        return [f"Classes trained: {summary['classes']}"]

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.store.hdf5 import read_arrays

        return {"regressor": read_arrays(paths[0], "regressor")}


def train_shard(context: StepContext, labels: Sequence[int]) -> "tuple[Regressor, dict[int, np.ndarray]]":
    """Return the regressors of some classes, and the archives of a plugin's nonlinear estimators by label."""
    from rcnn.stages.regress import train_plugin_regressor, train_regressor
    from rcnn.steps.support.labeled_regions import load_labeled_regions

    images = load_labeled_regions(context, "pool5")
    settings = context.settings.regress
    options: dict[str, Any] = {"jobs": context.jobs, "on_progress": context.progress.update}
    if (plugin := REGRESSORS.get(settings.method)).is_plugin:
        fit_class = partial(ESTIMATOR_TRAINERS.load("regressor"), plugin=plugin, class_names=context.classes)
        return train_plugin_regressor(images, labels, settings, fit_class, **options)
    return train_regressor(images, labels, settings, **options), {}
