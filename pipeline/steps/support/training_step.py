"""The base classes of the steps that train a network."""

from collections.abc import Mapping, Sequence
from typing import Any

from rcnn.config.schema import Settings
from rcnn.engine.costs import BACKBONE_TRAINING_GFLOP, get_area_factor
from rcnn.engine.step import Cost, ExternalInput, ModelParts, Step
from rcnn.stages.training.step_counts import resolve_step_count


class TrainingStep(Step):
    external_inputs: tuple[ExternalInput, ...] = (
        ExternalInput.LABELS,
        ExternalInput.CLASSES,
        ExternalInput.WEIGHTS,
    )
    requires_objects = True

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        return ["Steps: {steps:,}; loss from {first_loss:.3f} to {last_loss:.3f}".format(**summary)]


class ImageTrainingStep(TrainingStep):
    """Trains on whole images: on the stored dependency `map`, or without it through a trainable backbone."""

    def extend_declarations(self) -> None:
        self.setting_keys += ("backbone.name", "features.size", "features.short_side")
        if "map" not in self.dependencies:
            self.setting_keys += ("finetune.frozen",)
            self.external_inputs += (ExternalInput.IMAGES,)

    def validate(self, settings: Settings) -> None:
        from rcnn.steps.support.weight_checks import validate_initial_weights

        starts_from_fc = "heads" in self.setting_keys and settings.heads.pretrained
        validate_initial_weights(
            settings,
            trained_layers=("fc6", "fc7") if starts_from_fc else (),
            trains_backbone="map" not in self.dependencies,
        )

    def estimate_training_cost(
        self, settings: Settings, *, steps: int | None, image_count: int, batch_size: int
    ) -> Cost:
        """Return the cost of `steps` steps of `batch_size` images each."""
        is_frozen = "map" in self.dependencies
        step_count = resolve_step_count(steps, image_count, "maps" if is_frozen else "images")
        backbone_gflop = 0 if is_frozen else BACKBONE_TRAINING_GFLOP * get_area_factor(settings)
        return Cost(step_count * batch_size * (3 + backbone_gflop), 80_000_000)

    def export_model_parts(
        self, settings: Settings, paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        from rcnn.store.hdf5 import read_arrays

        parts = {
            part: read_arrays(paths[0], part)
            for part in ("backbone", "rpn", "heads", "classifier", "regressor")
        }
        # The classifier and the regressor hold the head's output layers.
        parts["heads"] = {
            key: array for key, array in parts["heads"].items() if not key.startswith(("softmax", "offsets"))
        }
        return parts
