"""The summary table and the full table, as Markdown."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from scripts.bench.inputs import Inputs
from scripts.bench.results import Comparison, Row, format_targets

METHOD = (
    "Commands and scripts are timed as whole processes, including startup and cache writes.\n"
    "All other times exclude imports, loading and warm-up."
)
LIBRARIES = ("torch", "opencv-contrib-python-headless", "scikit-learn", "numpy", "numba")
FULL_COLUMNS = (
    "Workload",
    "Implementation",
    "Time",
    "CPU time",
    "Peak memory",
    "Result",
    "Speed-up",
    "Targets",
)
# Rows are printed as they finish, so the widths are fixed. The workload is last, because it varies the most.
SUMMARY_COLUMN_WIDTHS = {
    "Group": 16,
    "Python API": 10,
    "Command": 9,
    "Fastest peer": 32,
    "API speed-up": 12,
    "Command speed-up": 16,
    "Workload": 8,
}


def format_summary_header() -> str:
    """Return the first two lines of the summary table."""
    rules = ["-" * width for width in SUMMARY_COLUMN_WIDTHS.values()]
    return f"{_format_summary_line(SUMMARY_COLUMN_WIDTHS)}\n{_format_summary_line(rules)}"


def format_summary_row(label: str, comparisons: Sequence[Comparison]) -> str:
    """Summarize a group at one size by its first comparison in which a row has a role."""
    title, rows = next(item for item in comparisons if any(row.role for row in item.rows))
    api_row, command_row = (
        next((row for row in rows if row.role == role), Row(None)) for role in ("api", "command")
    )
    peers = [row.measurement for row in rows if row.role == "peer"]
    peer = min(peers, key=lambda measurement: measurement.seconds, default=None)

    def format_time(row: Row) -> str:
        return f"{row.measurement.seconds:.2f} s" if row.measurement else ""

    def format_speedup(row: Row) -> str:
        return f"{row.speedups[peer.name]:.1f}x" if row.speedups else ""

    return _format_summary_line(
        [
            label,
            format_time(api_row),
            format_time(command_row),
            f"{peer.name}, {peer.seconds:.2f} s" if peer else "",
            format_speedup(api_row),
            format_speedup(command_row),
            title,
        ]
    )


def format_full_header(inputs: Inputs) -> str:
    """Return the description of the machine and the method, and the first two lines of the full table."""
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    lines = [
        "# Benchmark results",
        "",
        f"{_describe_processor()}, {inputs.jobs} cores. Python {platform.python_version()}, {libraries}.",
        f"Unless a row says otherwise, the images are from `val` of {inputs.data.name}, outside `minival`.",
    ]
    if inputs.random_layers:
        lines.append(f"Layers with random weights: {', '.join(inputs.random_layers)}.")
    lines += [METHOD, "Peak memory is always that of the whole process.", ""]
    lines += [_format_line(FULL_COLUMNS), _format_line(["---"] * len(FULL_COLUMNS))]
    return "\n".join(lines)


def format_full_rows(comparison: Comparison) -> str:
    """Return the lines of `comparison` in the full table."""
    lines = []
    for index, row in enumerate(comparison.rows):
        title = "" if index else f"**{comparison.title}**"
        costs = ["rcnn", "", "", ""]
        if measurement := row.measurement:
            costs = [
                measurement.name,
                f"{measurement.seconds:.2f} s",
                f"{measurement.cpu_seconds:.2f} s",
                f"{measurement.peak_bytes / 1e6:,.0f} MB",
            ]
        speedups = "; ".join(f"{speedup:.1f}x {name}" for name, speedup in row.speedups.items())
        lines.append(_format_line([title, *costs, row.result, speedups, format_targets(row.targets)]))
    return "\n".join(lines)


def _format_summary_line(values: Iterable[str]) -> str:
    return _format_line(map(str.ljust, values, SUMMARY_COLUMN_WIDTHS.values()))


def _format_line(values: Iterable[str]) -> str:
    return f"| {' | '.join(values)} |"


def _describe_processor() -> str:
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    match = re.search(r"model name\s*: (.*)", cpu_info)
    name = match[1] if match else platform.machine()
    for flag, extension in ("avx512f", "AVX-512"), ("avx2", "AVX2"):
        if flag in cpu_info:
            return f"{name} with {extension}"
    return name
