"""The report's template variables about training: losses, mining, and each stage's settings and time."""

from typing import Any

import numpy as np

from rcnn.config.loader import format_setting_value
from rcnn.engine.planner import Planner
from rcnn.engine.progress import format_duration
from rcnn.engine.step import Graph, PerImageStep, Step
from rcnn.engine.workspace import Workspace
from rcnn.presets.base import Preset
from rcnn.reporting.report.charts import Chart, Line, create_line_chart
from rcnn.reporting.report.thumbnails import Thumbnail
from rcnn.store.hdf5 import read_arrays

HARD_NEGATIVES_PER_CLASS = 3
MAX_GALLERY_CLASS_COUNT = 100
_LOSS_POINT_COUNT = 100
_MINING_CHART_TITLES = {
    "refit_objective": "Objective of each SVM",
    "refit_ranking_error": "Ranking error on new negatives",
    "refit_negatives": "Cached negatives",
}


def get_training_variables(planner: Planner, graph: Graph, preset: Preset) -> dict[str, Any]:
    """Return `charts`, `hard_negatives`, `svm_count`, `has_objective` and `stages` for finished steps."""
    charts = []
    mining_log: dict[str, np.ndarray] = {}
    for step, state in planner.states.items():
        if not isinstance(step, PerImageStep):
            [path] = state.paths
            mining_log |= read_arrays(path, "log")
            if (losses := read_arrays(path).get("losses")) is not None:
                charts.append(_create_loss_chart(step.name, losses))

    labels = np.unique(mining_log.get("refit_class", [])).tolist()
    # The background SVM has the label -1.
    class_names = [*planner.workspace.dataset.classes, "(background)"]
    if labels:
        masks = {class_names[label]: mining_log["refit_class"] == label for label in labels}
        for column, title in _MINING_CHART_TITLES.items():
            if column not in mining_log:
                continue
            lines = [
                Line(name, mining_log["refit_photos"][mask], mining_log[column][mask])
                for name, mask in masks.items()
            ]
            charts.append(create_line_chart(title, "images searched", lines))
    return {
        "charts": charts,
        "hard_negatives": [
            (class_names[label], _select_hard_negatives(planner.workspace, mining_log, label))
            for label in labels[:MAX_GALLERY_CLASS_COUNT]
        ],
        "svm_count": len(labels),
        "has_objective": "refit_objective" in mining_log,
        "stages": [
            (
                stage,
                _format_stage_time(planner, steps),
                _format_stage_settings(planner.workspace, steps, preset),
            )
            for stage, steps in graph.get_stages().items()
            if steps
        ],
    }


def _create_loss_chart(step_name: str, losses: np.ndarray) -> Chart:
    windows = np.array_split(losses, min(len(losses), _LOSS_POINT_COUNT))
    means = Line("", np.cumsum(list(map(len, windows))), np.array([window.mean() for window in windows]))
    return create_line_chart(f"Loss of {step_name}", "steps", [means])


def _select_hard_negatives(workspace: Workspace, log: dict[str, np.ndarray], label: int) -> list[Thumbnail]:
    rows = np.flatnonzero(log["hardest_class"] == label)
    # Overlapping boxes have similar scores, so each image is shown once.
    _, first_rows = np.unique(log["hardest_photo"][rows], return_index=True)
    score_name = "margin" if "refit_objective" in log else "score"
    return [
        Thumbnail(
            workspace.splits.train[log["hardest_photo"][row]],
            f"{score_name} {log['hardest_score'][row]:.2f}",
            log["hardest_box"][row],
        )
        for row in rows[np.sort(first_rows)][:HARD_NEGATIVES_PER_CLASS]
    ]


def _format_stage_time(planner: Planner, steps: list[Step]) -> str:
    # After joint training, the evaluation needs no maps or proposals of the training split.
    records = [planner.states[step].record for step in steps if step in planner.states]
    seconds, built_count = map(sum, zip(*map(planner.workspace.history.load_timing, records), strict=True))
    total_count = sum(len(set(record.keys)) for record in records)
    if not built_count:
        return "reused"
    if built_count < total_count:
        return f"{format_duration(seconds)} for {built_count:,} of {total_count:,} files"
    return format_duration(seconds)


def _format_stage_settings(workspace: Workspace, steps: list[Step], preset: Preset) -> list[str]:
    values = workspace.settings.select(*(key for step in steps for key in step.setting_keys))
    return [
        f"{key}={format_setting_value(value)}" for key, value in values.items() if preset.uses_setting(key)
    ]
