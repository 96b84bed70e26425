"""Line charts as coordinates, which the page's template draws in SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Longer lines are subsampled, because a chart is a few hundred pixels wide.
_MAX_POINT_COUNT = 200


class Line(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray


class Chart(NamedTuple):
    """Positions are in percent from the top left. A line is a name and points, a tick a position and text."""

    title: str
    x_title: str
    lines: list[tuple[str, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def format_polyline(x: np.ndarray, y: np.ndarray) -> str:
    """Return the SVG `points` of `(n,)` coordinates in [0, 1]."""
    indices = np.unique(np.linspace(0, len(x) - 1, min(len(x), _MAX_POINT_COUNT)).round().astype(int))
    return " ".join(f"{100 * x[index]:.1f},{100 - 100 * y[index]:.1f}" for index in indices)


def create_line_chart(
    title: str, x_title: str, lines: Sequence[Line], *, y_max: float = 0, log_x: bool = False
) -> Chart:
    """Return a chart whose axes start at 0, or at 1 if logarithmic. `y_max` defaults to the data's."""
    x_max = max(2, *(line.x.max() for line in lines))
    x_ticks = 10.0 ** np.arange(int(math.log10(x_max)) + 1) if log_x else _get_ticks(x_max)
    y_ticks = _get_ticks(y_max or max(1e-9, *(line.y.max() for line in lines)))

    def normalize_x(x: np.ndarray) -> np.ndarray:
        return np.log(x) / math.log(x_max) if log_x else x / x_ticks[-1]

    return Chart(
        title,
        x_title,
        lines=[(line.name, format_polyline(normalize_x(line.x), line.y / y_ticks[-1])) for line in lines],
        x_ticks=[(round(100 * normalize_x(tick).item(), 1), f"{tick:,.6g}") for tick in x_ticks],
        y_ticks=[(round(100 - 100 * tick / y_ticks[-1], 1), f"{tick:,.6g}") for tick in y_ticks],
    )


def _get_ticks(maximum: float) -> np.ndarray:
    """Return up to six round values from 0 to at least `maximum`."""
    unit = 10.0 ** math.floor(math.log10(maximum / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10, 20) if 5 * unit * factor >= maximum * (1 - 1e-9))
    return spacing * np.arange(math.ceil(maximum / spacing - 1e-9) + 1)
