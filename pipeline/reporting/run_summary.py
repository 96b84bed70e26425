"""What every run logs first: its dataset, splits and preset, and their problems."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rcnn.datasets.summary import format_problems
from rcnn.datasets.types import Problem
from rcnn.datasets.validation import find_small_objects
from rcnn.engine.progress import format_count
from rcnn.engine.workspace import Workspace

if TYPE_CHECKING:
    from rcnn.presets.base import Preset

logger = logging.getLogger(__name__)


class RunSummaryLogger:
    """Logs an experiment's description once, and each warning when it first applies."""

    def __init__(self) -> None:
        self._is_described = False
        self._logged_warnings: set[str] = set()

    def log(self, workspace: Workspace, preset: "Preset") -> None:
        if not self._is_described:
            self._is_described = True
            _log_description(workspace, preset)
        for warning in _list_warnings(workspace, preset):
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                logger.warning(warning)


def _log_description(workspace: Workspace, preset: "Preset") -> None:
    dataset = workspace.dataset
    splits = workspace.splits
    logger.info(
        f"Dataset {workspace.settings.data.path} ({dataset.format.upper()}, "
        f"{format_count(len(dataset.classes), 'class')}); "
        f"training on {splits.train_name} ({format_count(len(splits.train), 'image')}), "
        f"evaluating on {splits.test_name} ({len(splits.test):,}); preset {preset.name}"
    )
    if splits.note:
        logger.info(splits.note)


def _list_warnings(workspace: Workspace, preset: "Preset") -> Iterator[str]:
    """Yield one line per kind of problem."""
    dataset = workspace.dataset
    splits = workspace.splits
    settings = workspace.settings
    if unused_keys := preset.list_unused_changes(settings):
        yield f"the preset {preset.name} does not use {', '.join(unused_keys)}."

    problems = [*dataset.problems, *splits.excluded]
    trained_labels = {item.label for sample in splits.train for item in sample.objects if not item.crowd}
    for name in dataset.classes:
        if name not in trained_labels:
            problems.append(Problem("Class with no training example, never detected", name))
    if settings.proposals.method != "rpn":
        problems += find_small_objects(workspace.get_samples("all"), settings.proposals)
    yield from format_problems(problems)
