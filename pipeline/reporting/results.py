"""What `Experiment.run_stage` and `Experiment.compare` return."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rcnn.datasets.summary import escape_unprintable
from rcnn.engine.html_table import format_html_table
from rcnn.engine.planner import Planner
from rcnn.engine.progress import format_bytes
from rcnn.engine.step import PerImageStep, Step
from rcnn.reporting.tables import format_comparison, format_metrics, tabulate_comparison

if TYPE_CHECKING:
    from rcnn.inference.metrics import Metrics


@dataclass(frozen=True)
class StageSummary:
    """The `lines` that a stage's command prints, and the `values` of its JSON."""

    lines: list[str]
    values: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return what the stage's command prints with `--json`."""
        return copy.deepcopy(self.values)

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, self.lines))


@dataclass(frozen=True)
class ComparisonRun:
    """One combination of a grid's `settings`, with either its `metrics` or the `error` that stopped it."""

    settings: dict[str, Any]
    metrics: "Metrics | None" = None
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return an element of `runs` in `rcnn compare --json`."""
        result = self.metrics.to_dict() if self.metrics else {"not_run": self.error}
        return {"settings": dict(self.settings), **result}


class Comparison(tuple[ComparisonRun, ...]):
    """One run per combination of a grid, whose last key varies fastest."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `rcnn compare --json` prints."""
        return {"runs": [run.to_dict() for run in self]}

    def __repr__(self) -> str:
        return "\n".join(map(escape_unprintable, format_comparison(self.to_dict()["runs"])))

    def _repr_html_(self) -> str:
        return format_html_table(*tabulate_comparison(self.to_dict()["runs"]))


def summarize_steps(planner: Planner, steps: Sequence[Step]) -> StageSummary:
    """Return the summary of a stage's finished steps: their files if they are per image, else the first's."""
    if any(isinstance(step, PerImageStep) for step in steps):
        return _list_artifacts(planner, steps)
    from rcnn.store.hdf5 import read_attribute

    [path] = planner.states[steps[0]].paths
    values = read_attribute(path, "summary") | {"artifact": path}
    return StageSummary([*steps[0].format_summary(values), f"Artifact: {path}"], values)


def summarize_metrics(metrics: "Metrics") -> StageSummary:
    """Return the summary of the stage `evaluate`."""
    return StageSummary(format_metrics(metrics.to_dict()), metrics.to_dict())


def _list_artifacts(planner: Planner, steps: Sequence[Step]) -> StageSummary:
    """Return the number and size of the steps' files, and each image's files by step."""
    paths_by_image: dict[str, dict[str, str]] = {}
    for step in steps:
        if isinstance(step, PerImageStep):
            samples = planner.workspace.get_samples(step.split)
            for sample, path in zip(samples, planner.states[step].paths, strict=True):
                paths_by_image.setdefault(sample.name, {})[step.name] = path
    paths = {path for step in steps for path in planner.states[step].paths}
    byte_count = sum(map(os.path.getsize, paths))
    return StageSummary(
        [f"Files: {len(paths):,} ({format_bytes(byte_count)})"],
        {"files": len(paths), "bytes": byte_count, "photos": paths_by_image},
    )
