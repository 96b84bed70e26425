"""Progress bars, and the formatting of counts, durations and sizes."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

# Without a terminal, progress is logged at this interval.
LOG_INTERVAL_SECONDS = 20.0
NOTEBOOK_COLUMN_COUNT = 90


class _LogStream:
    """Turns each redraw of a progress bar into a log line."""

    def write(self, text: str) -> None:
        if text.strip():
            logger.info(text.strip())


@contextmanager
def track_progress(name: str, total: int | None = None) -> Iterator["tqdm"]:
    """Yield a progress bar, and log the elapsed time at the end.

    The bar shows if INFO logging is enabled. In a notebook, it shows unless the logger `rcnn` was given a
    higher level.
    """
    from tqdm import tqdm

    start_time = time.monotonic()
    outcome = "stopped after"
    try:
        with tqdm(desc=name, total=total, leave=False, **_get_bar_options()) as bar:
            yield bar
        outcome = "done in"
    finally:
        logger.info(f"{name}: {outcome} {format_duration(time.monotonic() - start_time)}")


def is_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return bool(get_shell) and hasattr(get_shell(), "kernel")  # type: ignore[misc]


def silence_widget_warning() -> None:
    """Import `tqdm.auto` before huggingface_hub does: in a notebook without ipywidgets, the import warns."""
    if is_notebook() and "tqdm.auto" not in sys.modules:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")
            import tqdm.auto  # noqa: F401


def _get_bar_options() -> dict[str, Any]:
    if is_notebook():
        # A text bar needs no widget extension. Jupyter would show standard error on a red background.
        is_silenced = logging.getLogger("rcnn").level > logging.INFO
        return {"file": sys.stdout, "ncols": NOTEBOOK_COLUMN_COUNT, "disable": is_silenced}
    if not logger.isEnabledFor(logging.INFO):
        return {"disable": True}
    if sys.stderr.isatty():
        return {"disable": False}
    return {
        "disable": False,
        "file": _LogStream(),
        "delay": LOG_INTERVAL_SECONDS,
        "mininterval": LOG_INTERVAL_SECONDS,
        "maxinterval": float("inf"),
        "bar_format": "{desc}: {n_fmt}/{total_fmt}, {remaining} left{postfix}",
    }


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 image", "1,200 images" or "3 classes"."""
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else suffix}"


def format_duration(seconds: float) -> str:
    """Return, for example, "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_bytes(byte_count: float) -> str:
    """Return a size in kB, MB or GB."""
    for unit_bytes, unit in (1e9, "GB"), (1e6, "MB"):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count / 1e3:.1f} kB"
