"""Which stages are up to date, and why the others would rerun."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rcnn.config.loader import format_setting_value
from rcnn.datasets.summary import escape_unprintable
from rcnn.engine.html_table import format_html_table
from rcnn.engine.planner import Planner
from rcnn.engine.progress import format_bytes
from rcnn.engine.step import Graph, PerImageStep, Step
from rcnn.store.run_history import StepRecord

_MAX_LISTED_ITEMS = 3

type State = Literal["fresh", "stale", "missing"]


class StageStatus(NamedTuple):
    name: str
    state: State
    reason: str
    bytes: int


class Status(tuple[StageStatus, ...]):
    """The status of each stage, in display order."""

    def get_stage(self, name: str) -> StageStatus:
        """Return the status of one stage, or raise KeyError if the preset has none of that name."""
        return {stage.name: stage for stage in self}[name]

    def to_dict(self) -> dict[str, Any]:
        """Return what `rcnn status --json` prints."""
        return {"stages": [stage._asdict() for stage in self], "bytes": sum(stage.bytes for stage in self)}

    def format_lines(self) -> list[str]:
        """Return one aligned line per stage."""
        return [
            f"{name:<10} {state:<8}{format_bytes(size):>9}  {reason}" for name, state, reason, size in self
        ]

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, self.format_lines()))

    def _repr_html_(self) -> str:
        rows = [(stage.name, stage.state, format_bytes(stage.bytes), stage.reason) for stage in self]
        return format_html_table([("Stage", "State", "Size", "Reason"), *rows])


def get_stage_statuses(planner: Planner, graph: Graph) -> Status:
    """Return the status of each stage of `graph`, in display order."""
    stages = graph.get_stages()
    states = planner.plan(step for steps in stages.values() for step in steps)
    statuses = []
    for name, steps in stages.items():
        paths = {path for step in steps for path in states[step].paths}
        statuses.append(
            StageStatus(name, *_get_state(planner, name, steps), sum(map(os.path.getsize, paths)))
        )
    return Status(statuses)


def list_changes(step: Step, previous: StepRecord, current: StepRecord) -> list[str]:
    """Describe the differences between two records of a step."""
    changes = []
    for key in _get_changed_keys(previous.settings, current.settings):
        before, after = (format_setting_value(record.settings.get(key)) for record in (previous, current))
        changes.append(f"{key} changed from {before} to {after}")
    if file_names := _get_changed_keys(previous.code, current.code):
        changes.append(f"code changed in {join_first_items(file_names, ', ')}")
    for name in _get_changed_keys(previous.inputs, current.inputs):
        source = step.dependencies[name].stage if name in step.dependencies else name
        if name not in current.inputs:
            changes.append(f"no longer uses the {name}")
        elif current.inputs[name] and source != step.stage:
            changes.append(f"{source} changed")
    return changes


def join_first_items(items: Sequence[str], separator: str) -> str:
    """Join the first `_MAX_LISTED_ITEMS` items, and the number of the others."""
    text = separator.join(items[:_MAX_LISTED_ITEMS])
    return f"{text} and {len(items) - _MAX_LISTED_ITEMS} more" if len(items) > _MAX_LISTED_ITEMS else text


def _get_state(planner: Planner, stage: str, steps: list[Step]) -> tuple[State, str]:
    """Return the state of one stage, and the reason for it."""
    if not steps:
        return "fresh", "not needed with these settings"
    pending_steps = [step for step in steps if planner.states[step].missing_count]
    if not pending_steps:
        pinned_step = next((step for step in steps if step.pinned_key), None)
        return "fresh", f"kept by {pinned_step.reuse_setting}" if pinned_step else "up to date"

    history = planner.workspace.history
    previous_records = {step: next(history.list_records(step.name), None) for step in steps}
    has_run = any(previous_records[step] for step in pending_steps)
    changes = []
    for step in pending_steps:
        if previous := previous_records[step]:
            changes += list_changes(step, previous, planner.states[step].record)
        elif any(previous_records.values()) and _has_dependent_run(planner, step):
            changes.append(f"{step.name} has not run")
    waits = [
        f"waits for {dependency.stage}"
        for step in pending_steps
        for dependency in step.dependencies.values()
        if dependency.stage != stage and planner.states[dependency].missing_count
    ]
    state: State = "stale"
    if not changes and not (has_run and waits):
        state = "missing"
        changes = ["artifacts were deleted or corrupted" if has_run else "has not run to its end yet"]
    return state, "; ".join([*dict.fromkeys(changes + waits), *_describe_progress(planner, steps)])


def _has_dependent_run(planner: Planner, step: Step) -> bool:
    """Return whether a step that depends on `step` has a record. If `step` has none, a setting added it."""
    dependents = (other for other in planner.states if step in other.dependencies.values())
    return any(any(planner.workspace.history.list_records(other.name)) for other in dependents)


def _describe_progress(planner: Planner, steps: list[Step]) -> list[str]:
    """Return the number of images left, if a stage has finished some but not all."""
    is_pending: dict[str, bool] = {}
    for step in steps:
        if isinstance(step, PerImageStep):
            samples = planner.workspace.get_samples(step.split)
            for sample, artifact in zip(samples, planner.states[step].artifacts, strict=True):
                is_pending[sample.name] = not artifact or is_pending.get(sample.name, False)
    pending_count = sum(is_pending.values())
    return (
        [f"{pending_count} of {len(is_pending)} images to do"] if 0 < pending_count < len(is_pending) else []
    )


def _get_changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
