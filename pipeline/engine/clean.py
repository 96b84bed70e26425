"""Finding and deleting a dataset's outdated artifacts."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rcnn.engine.planner import Planner
from rcnn.engine.progress import format_bytes, format_count
from rcnn.engine.status import join_first_items, list_changes
from rcnn.engine.step import Graph
from rcnn.stages.common.errors import RcnnError
from rcnn.store.artifacts import Artifact
from rcnn.store.locks import count_running_jobs, hold_lock
from rcnn.store.run_history import RunHistory


class OutdatedGroup(NamedTuple):
    """The outdated artifacts of one step that have the same cause."""

    step_name: str
    reason: str
    artifacts: list[Artifact]
    bytes: int

    def __repr__(self) -> str:
        size = f"{format_count(len(self.artifacts), 'file')}, {format_bytes(self.bytes)}"
        return f"<OutdatedGroup {self.step_name} ({size}): {self.reason}>"


def find_outdated_artifacts(planner: Planner, graph: Graph) -> list[OutdatedGroup]:
    """Return this dataset's artifacts that `graph`, the latest runs and other datasets do not use."""
    with _exclude_jobs(planner.workspace.history):
        return list(_group_by_cause(planner, _list_outdated(planner, graph)))


def delete_outdated_artifacts(planner: Planner, graph: Graph, confirmed: Collection[Artifact]) -> int:
    """Delete those of the `confirmed` artifacts that are still outdated, and return their number."""
    workspace = planner.workspace
    with _exclude_jobs(workspace.history):
        artifacts_to_delete = set(confirmed).intersection(_list_outdated(planner, graph))
        for artifact in artifacts_to_delete:
            os.unlink(artifact.path)
        remaining_keys = {artifact.key for _, artifact in workspace.store.list_artifacts()}
        workspace.history.remove_keys({artifact.key for artifact in artifacts_to_delete} - remaining_keys)
    return len(artifacts_to_delete)


@contextmanager
def _exclude_jobs(history: RunHistory) -> Iterator[None]:
    with hold_lock(history):
        if count_running_jobs(history):
            raise RcnnError(
                "A job is running on this dataset, so nothing is deleted. Clean when it has ended."
            )
        yield


def _list_outdated(planner: Planner, graph: Graph) -> list[Artifact]:
    store = planner.workspace.store
    history = planner.workspace.history
    store.refresh()
    states = planner.plan([graph.recall, graph.evaluate]).values()
    # A checkpoint has the key of its unfinished artifact.
    unfinished_keys = {
        key
        for state in states
        for key, artifact in zip(state.record.keys, state.artifacts, strict=True)
        if not artifact
    }
    candidate_keys = history.get_exclusive_keys() - unfinished_keys
    used_keys = history.load_latest_run_keys().union(*(state.record.keys for state in states))
    # Under a used key, `find` passes over a corrupt file and one that a forced rerun has superseded.
    return [
        artifact
        for kind, artifact in store.list_artifacts()
        if artifact.key in candidate_keys
        and not (artifact.key in used_keys and store.find(kind, artifact.key) == artifact)
    ]


def _group_by_cause(planner: Planner, artifacts: list[Artifact]) -> Iterator[OutdatedGroup]:
    """Attribute each artifact to the latest record that has its key, and compare that with the plan."""
    history = planner.workspace.history
    ungrouped: dict[str, list[Artifact]] = {}
    for artifact in artifacts:
        ungrouped.setdefault(artifact.key, []).append(artifact)
    current_steps = {step.name: step for step in planner.states}
    for step_name in history.list_step_names():
        by_reason: dict[str, list[Artifact]] = {}
        for record in history.list_records(step_name, include_unfinished=True):
            if matched := [artifact for key in record.keys for artifact in ungrouped.pop(key, ())]:
                changes = ["not a step with these settings"]
                if step := current_steps.get(step_name):
                    changes = list_changes(step, record, planner.states[step].record) or ["superseded"]
                by_reason.setdefault(join_first_items(changes, "; "), []).extend(matched)
        for reason, matched in by_reason.items():
            byte_count = sum(os.path.getsize(artifact.path) for artifact in matched)
            yield OutdatedGroup(step_name, reason, matched, byte_count)
