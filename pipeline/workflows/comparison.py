"""Evaluating every combination in a grid of settings from the command line."""

import re
from collections.abc import Sequence
from typing import Any

from rcnn.api import compare_experiments
from rcnn.config.grid import expand_grid
from rcnn.config.loader import split_assignments
from rcnn.engine.options import ExperimentOptions
from rcnn.reporting.results import Comparison


def parse_grid(arguments: Sequence[str]) -> list[dict[str, str]]:
    """Return every combination of the values in `KEY=A,B ...`. A comma in brackets is part of a list."""
    return expand_grid(
        (key, [value.strip() for value in re.split(r",(?![^\[]*\])", text)])
        for key, text in split_assignments(arguments)
    )


def compare_grid(arguments: Sequence[str], **options: Any) -> Comparison:
    """`options` are the arguments of `Experiment`. They need to be complete only with the grid's values."""
    return compare_experiments(ExperimentOptions(**options), parse_grid(arguments))
