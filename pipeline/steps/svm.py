"""The classifier: SVMs, a plugin's estimators or the fine-tuned softmax, with its calibration."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rcnn.config.schema import FIELDS, Settings
from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import estimate_proposal_count
from rcnn.engine.step import Cost, ExternalInput, ModelParts, Step
from rcnn.inference.encoders import REGION_ENCODERS
from rcnn.stages.backbones.layers import SOFTMAX, get_layer_keys
from rcnn.stages.common.components import CLASSIFIERS, SVM_SOLVERS
from rcnn.stages.common.errors import RcnnError
from rcnn.steps.support.estimator_plugins import ESTIMATOR_TRAINERS, map_shards_with_plugin

if TYPE_CHECKING:
    import numpy as np

    from rcnn.stages.svm import SvmShard

logger = logging.getLogger(__name__)

# The settings of the built-in SVM, which have no effect on a plugin.
_SOLVER_KEYS = tuple(
    f"svm.{name}"
    for name in ("solver", "c", "positive_weight", "bias_feature", "hard_above", "evict_below", "refit_after")
)


class SvmStep(Step):
    """Depends on the inputs of `load_labeled_regions`, and on the fine-tuned `network`, if any."""

    kind = "svm"
    stage = "svm"
    setting_keys: tuple[str, ...] = ("svm",)
    external_inputs: tuple[ExternalInput, ...] = (ExternalInput.LABELS, ExternalInput.CLASSES)
    requires_objects = True

    def extend_declarations(self) -> None:
        if "map" in self.dependencies:
            self.setting_keys += ("pool",)
        if "network" in self.dependencies:
            self.external_inputs += (ExternalInput.CALIBRATION_SPLIT,)

    def get_implementations(self, settings: Settings) -> list[str]:
        modules = [SVM_SOLVERS.get_module_name(settings.svm.solver)]
        if CLASSIFIERS.get(settings.svm.classifier).is_plugin:
            modules = [ESTIMATOR_TRAINERS.get_module_name("classifier")]
        return (
            [*modules, REGION_ENCODERS.get_module_name("pooled")] if "map" in self.dependencies else modules
        )

    def validate(self, settings: Settings) -> None:
        if (plugin := CLASSIFIERS.get(settings.svm.classifier)).is_plugin:
            from rcnn.stages.training.estimator_validation import validate_estimator_plugin

            validate_estimator_plugin(plugin)
            values = settings.select(*_SOLVER_KEYS)
            if changed_keys := [key for key, value in values.items() if value != FIELDS[key].default]:
                logger.warning(f"{plugin.display_name} does not use {', '.join(changed_keys)}.")

    def run(self, context: StepContext) -> bytes:
        from rcnn.stages import svm
        from rcnn.stages.ops.nonlinear import StoredEstimators
        from rcnn.steps.support.labeled_regions import load_labeled_regions
        from rcnn.store.hdf5 import encode_hdf5

        settings = context.settings.svm
        class_count = len(context.classes)
        groups = svm.group_labels(class_count, settings) if settings.classifier != "softmax" else []
        context.progress.total = svm.count_progress_steps(len(context.samples), len(groups))
        plugin = CLASSIFIERS.get(settings.classifier)
        archives = {}
        if plugin.is_plugin:
            shards = map_shards_with_plugin(context, train_shard, groups, plugin)
            classifier, log = svm.build_classifier(shards, class_count)
            results = [result for shard in shards for result in shard.svms]
            archives = {result.label: result.archive for result in results if result.archive is not None}
        elif groups:
            classifier, log = svm.build_classifier(context.map_shards(train_shard, groups), class_count)
        else:
            images = load_labeled_regions(context, settings.layer)
            classifier, log = svm.calibrate_softmax(
                images, _read_softmax_layer(context), **_get_options(context)
            )
        summary = {"classes": int(classifier.trained.sum()), "refits": len(log["refit_class"])}
        arrays = vars(classifier) | StoredEstimators(plugin, archives).to_arrays()
        return encode_hdf5({"classifier": arrays, "log": log}, summary=summary, classes=context.classes)

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        gflop_per_region = 0.002 if "map" in self.dependencies else 0.008
        return Cost(gflop_per_region * estimate_proposal_count(settings, samples))

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        return [f"Classes trained: {summary['classes']}"]

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.store.hdf5 import read_arrays

        return {"classifier": read_arrays(paths[0], "classifier")}


def train_shard(context: StepContext, label_groups: Sequence[Sequence[int]]) -> "SvmShard":
    """Train the SVMs of some groups of labels."""
    from rcnn.stages.svm import SvmTrainer
    from rcnn.steps.support.labeled_regions import load_labeled_regions

    settings = context.settings.svm
    images = load_labeled_regions(context, settings.layer)
    options = _get_options(context)
    if CLASSIFIERS.get(settings.classifier).is_plugin:
        options["create_svm"] = partial(ESTIMATOR_TRAINERS.load("classifier"), class_names=context.classes)
    return SvmTrainer(images, len(context.classes), settings, **options).train(label_groups)


def _get_options(context: StepContext) -> dict[str, Any]:
    """Return the keyword arguments of `SvmTrainer` and `calibrate_softmax`."""
    # Fine-tuning has seen all other images. Without it, any image can calibrate.
    indices = select_calibration_indices(context.samples) if "network" in context.inputs else None
    return {"calibration_indices": indices, "jobs": context.jobs, "on_progress": context.progress.update}


def _read_softmax_layer(context: StepContext) -> "tuple[np.ndarray, np.ndarray]":
    from rcnn.store.hdf5 import open_hdf5, read_attribute

    [path] = context.inputs["network"]
    if read_attribute(path, "classes") != list(context.classes):
        raise RcnnError(
            "The kept network's softmax is for other classes. Set finetune.keep=false or svm.classifier=svm."
        )
    with open_hdf5(path) as file:
        weight, bias = (file["weights"][key][()] for key in get_layer_keys(SOFTMAX))
    return weight, bias
