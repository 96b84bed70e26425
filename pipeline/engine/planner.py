"""Computing each step's artifact keys, and finding which of them the cache has."""

import json
import marshal
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rcnn.config.schema import Settings
from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.engine.step import ExternalInput, PerImageStep, Step, sort_topologically
from rcnn.engine.workspace import Workspace, pause_garbage_collection
from rcnn.files import digest_bytes, digest_value
from rcnn.store.artifacts import Artifact
from rcnn.store.run_history import StepRecord

# The digest or key of anything that depends on an artifact which does not exist yet.
UNKNOWN = ""


@dataclass
class StepState:
    """A step's record, and its artifact for each key, or None where that has to be built."""

    record: StepRecord
    artifacts: list[Artifact | None]

    @property
    def missing_count(self) -> int:
        return self.artifacts.count(None)

    @property
    def paths(self) -> list[str]:
        return [artifact.path for artifact in self.artifacts if artifact]


class Planner:
    """`states` holds the latest result of `plan_step` for each step."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.states: dict[Step, StepState] = {}
        self._input_digests: dict[tuple[ExternalInput, str], str | list[str]] = {}

    @pause_garbage_collection()
    def plan(self, targets: Iterable[Step]) -> dict[Step, StepState]:
        """Return the states of the targets and their dependencies, in topological order."""
        return {step: self.plan_step(step) for step in sort_topologically(targets)}

    def plan_step(self, step: Step) -> StepState:
        """Return the current state of a step whose dependencies have been planned."""
        settings = self.get_settings(step)
        modules = [type(step).__module__, *step.get_implementations(settings)]
        code = self.workspace.code_fingerprints.compute(modules, settings.get_components(*step.setting_keys))
        record = self.create_record(step, code)
        self.states[step] = StepState(record, self.find_artifacts(step, record))
        return self.states[step]

    def get_settings(self, step: Step) -> Settings:
        """Return the experiment's settings with the step's overrides."""
        return self.workspace.settings.with_overrides(step.overrides)

    def get_input_paths(self, step: Step) -> dict[str, list[str]]:
        """Return the artifact paths of each dependency."""
        return {name: self.states[dependency].paths for name, dependency in step.dependencies.items()}

    def find_artifacts(self, step: Step, record: StepRecord) -> list[Artifact | None]:
        """Return the intact artifact, or None, for each key of `record`."""
        store = self.workspace.store
        return [store.find(step.kind, key) if key else None for key in record.keys]

    def create_record(self, step: Step, code: Mapping[str, str]) -> StepRecord:
        """Derive the step's keys from its settings, the digests in `code`, and its inputs' content."""
        settings = self._select_settings(step)
        inputs = {str(name): self._digest_external_input(name, step.split) for name in step.external_inputs}
        for name, dependency in step.dependencies.items():
            digests = [
                artifact.digest if artifact else UNKNOWN for artifact in self.states[dependency].artifacts
            ]
            inputs[name] = digests if isinstance(dependency, PerImageStep) else digests[0]
        inputs = dict(sorted(inputs.items()))
        totals = {
            name: value if isinstance(value, str) else _combine_digests(value)
            for name, value in inputs.items()
        }

        recipe = digest_value([step.kind, settings, code, list(inputs)])
        if step.pinned_key:
            keys = [step.pinned_key]
        elif isinstance(step, PerImageStep):
            image_count = len(self.workspace.get_samples(step.split))
            columns = [
                [value] * image_count if isinstance(value, str) else value for value in inputs.values()
            ]
            keys = [_combine_digests([recipe, *row]) for row in zip(*columns, strict=True)]
        else:
            keys = [_combine_digests([recipe, *totals.values()])]
        return StepRecord(settings, dict(code), totals, self.workspace.split_signature, keys)

    def pin_reusable_artifact(self, step: Step) -> None:
        """Pin `step` to the first of `list_reusable_keys`, if there is one."""
        weights_step = step.dependencies.get("backbone")
        dependencies = {"backbone": weights_step} if weights_step else {}
        self.plan(dependencies.values())
        if key := next(self.list_reusable_keys(step), None):
            step.pinned_key = key
            step.dependencies = dependencies

    def list_reusable_keys(self, step: Step) -> Iterator[str]:
        """Yield the step's artifacts with the same settings, plugins, weights and split, the latest first.

        Those that were trained on an image of the evaluation split are omitted.
        """
        workspace = self.workspace
        test_digests = set(map(workspace.get_image_digest, workspace.splits.test))
        components = self.get_settings(step).get_components(*step.setting_keys)
        code = workspace.code_fingerprints.compute((), components)
        plugins = {
            component.display_name: code[component.display_name]
            for component in components
            if component.is_plugin
        }
        weights = {str(ExternalInput.WEIGHTS): workspace.get_weights_digest()}
        if weights_step := step.dependencies.get("backbone"):
            [artifact] = self.states[weights_step].artifacts
            weights["backbone"] = artifact.digest if artifact else UNKNOWN
        expected = self._select_settings(step), workspace.split_signature
        for record in workspace.history.list_records(step.name):
            has_same_network = (
                plugins.items() <= record.code.items() and weights.items() <= record.inputs.items()
            )
            if has_same_network and (record.settings, record.split) == expected:
                [key] = record.keys
                training_digests = workspace.history.load_image_digests(key)
                is_leak_free = training_digests and training_digests.isdisjoint(test_digests)
                if is_leak_free and workspace.store.find(step.kind, key):
                    yield key

    def _select_settings(self, step: Step) -> dict[str, Any]:
        """Return the step's declared settings as they read back from JSON."""
        values = self.get_settings(step).select(*step.setting_keys)
        values.pop(step.reuse_setting, None)
        return json.loads(json.dumps(values))

    def _digest_external_input(self, name: ExternalInput, split: str) -> str | list[str]:
        if name is ExternalInput.WEIGHTS:  # Not cached: the file may be replaced between two steps.
            return self.workspace.get_weights_digest()
        if (name, split) not in self._input_digests:
            self._input_digests[name, split] = self._digest_dataset_input(name, split)
        return self._input_digests[name, split]

    def _digest_dataset_input(self, name: ExternalInput, split: str) -> str | list[str]:
        """Return one digest per image, or a single one."""
        samples = self.workspace.get_samples(split)
        match name:
            case ExternalInput.IMAGES:
                return list(map(self.workspace.get_image_digest, samples))
            case ExternalInput.IMAGE_SIZES:
                return [f"{sample.width}x{sample.height}" for sample in samples]
            case ExternalInput.GROUND_TRUTH_BOXES:
                return [
                    _digest_numbers([item.box for item in sample.objects if not item.crowd])
                    for sample in samples
                ]
            case ExternalInput.LABELS:
                return [
                    _digest_numbers((sample.width, sample.height, list(map(tuple, sample.objects))))
                    for sample in samples
                ]
            case ExternalInput.CALIBRATION_SPLIT:
                return digest_value(select_calibration_indices(samples))
            case _:
                return digest_value(self.workspace.dataset.classes)


def _combine_digests(digests: list[str]) -> str:
    return UNKNOWN if UNKNOWN in digests else digest_bytes(" ".join(digests).encode())


def _digest_numbers(value: Any) -> str:
    # Formatting floats as JSON is slow. Version 2 of marshal depends on nothing but the values.
    return digest_bytes(marshal.dumps(value, 2))
