"""Formatting of problems for a terminal."""

from collections.abc import Iterable

from rcnn.datasets.types import Problem

_MAX_LISTED_FILES = 3


def group_problems(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Return the problems per `kind`, in order of first occurrence."""
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.kind, []).append(problem)
    return groups


def format_problem(problem: Problem) -> str:
    """Return `file (detail)`, with unprintable characters escaped."""
    return escape_unprintable(f"{problem.file} ({problem.detail})" if problem.detail else problem.file)


def format_problems(problems: Iterable[Problem]) -> list[str]:
    """Return one line per `kind`, with its first files and the number of the others."""
    lines = []
    for kind, group in group_problems(problems).items():
        line = f"{kind}: {', '.join(map(format_problem, group[:_MAX_LISTED_FILES]))}"
        if len(group) > _MAX_LISTED_FILES:
            line += f" and {len(group) - _MAX_LISTED_FILES:,} more (`rcnn data` lists all)"
        lines.append(line)
    return lines


def escape_unprintable(text: str) -> str:
    """Return `text` with backslash escapes for control characters, which a terminal would interpret."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
