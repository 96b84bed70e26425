"""A grid of settings: the values to try per key, and their combinations."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from rcnn.config.loader import parse_overrides
from rcnn.config.presets import get_preset
from rcnn.config.schema import normalize_key
from rcnn.stages.common.errors import RcnnError

MAX_RUN_COUNT = 200


def expand_grid(axes: Iterable[tuple[str, Iterable[Any]]]) -> list[dict[str, Any]]:
    """Return every combination of the `(key, values)` pairs, after validating each value.

    A key is a setting or "preset". Strings are kept as they are, and other values become built-in types.
    """
    grid: dict[str, list[Any]] = {}
    for name, values in axes:
        key = "preset" if name.strip().lower() == "preset" else normalize_key(name)
        if key in grid:
            raise RcnnError(f"{key} is in the grid twice. Give all its values at once: {key}=A,B")
        is_list = (
            isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
        )
        parsed = [_parse_grid_value(key, value) for value in values] if is_list else []
        if not parsed:
            raise RcnnError(f"The grid's {key} must be a non-empty list of values, got {values!r}.")
        grid[key] = list({repr(value): value for value in parsed}.values())
    if (run_count := math.prod(map(len, grid.values()))) > MAX_RUN_COUNT:
        raise RcnnError(f"The grid has {run_count:,} combinations, and the limit is {MAX_RUN_COUNT}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _parse_grid_value(key: str, value: Any) -> Any:
    parsed = get_preset(value).name if key == "preset" else parse_overrides({key: value})[key]
    return str(value) if isinstance(value, str) else parsed
