"""Results go to standard output, and the log to standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from rcnn.datasets.summary import escape_unprintable

_STDOUT_KEY = "rcnn.stdout"
_WARNINGS_KEY = "rcnn.warnings"


class _StderrHandler(logging.Handler):
    """Prints each record, and collects the warnings for `--json`."""

    def __init__(self, warnings: list[str]) -> None:
        super().__init__()
        self._warnings = warnings

    def emit(self, record: logging.LogRecord) -> None:
        message = escape_unprintable(record.getMessage())
        if record.levelno >= logging.WARNING:
            self._warnings.append(message)
            message = f"{record.levelname.capitalize()}: {message}"
        click.echo(message, err=True)


@contextmanager
def log_to_stderr(context: click.Context) -> Iterator[None]:
    """Show rcnn's log from the level INFO."""
    logger = logging.getLogger("rcnn")
    previous_level = logger.level
    handler = _StderrHandler(context.meta.setdefault(_WARNINGS_KEY, []))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def reserve_stdout(context: click.Context) -> Iterator[None]:
    """Send what a plugin or a library prints to standard error. Only `print_text` reaches standard output."""
    context.meta[_STDOUT_KEY] = sys.stdout
    with redirect_stdout(sys.stderr):
        yield


def print_text(text: str, *, to_stderr: bool = False) -> None:
    """Print to the standard output that `reserve_stdout` has set aside, or to standard error."""
    click.echo(text, file=sys.stderr if to_stderr else click.get_current_context().meta.get(_STDOUT_KEY))


def print_result(result: Mapping[str, Any], lines: Iterable[str], *, as_json: bool) -> None:
    """Print `lines`, or `result` as one line of JSON with any `warnings` since the last result."""
    if not as_json:
        print_text("\n".join(map(escape_unprintable, lines)))
        return
    warnings = click.get_current_context().meta[_WARNINGS_KEY]
    print_text(json.dumps({**result, "warnings": warnings} if warnings else result))
    warnings.clear()
