"""Measurements, and the comparisons that group them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

API_NAME = "rcnn, Python API"

# The column of the summary table that a row can appear in.
type Role = Literal["api", "command", "peer"]


@dataclass(frozen=True)
class Measurement:
    """`result` is a function's return value, or a command's standard output."""

    name: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    result: Any


@dataclass(frozen=True)
class Row:
    """A row of the full table. `measurement` is None if nothing was timed."""

    measurement: Measurement | None
    _: KW_ONLY
    role: Role | None = None
    result: str = ""
    # The time of each peer divided by this row's, by the peer's name.
    speedups: Mapping[str, float] = field(default_factory=dict)
    # Whether each target is met, by its description.
    targets: Mapping[str, bool] = field(default_factory=dict)


class Comparison(NamedTuple):
    """The rows of one workload."""

    title: str
    rows: Sequence[Row]


def sum_measurements(name: str, measurements: Sequence[Measurement]) -> Measurement:
    """Return the cost of consecutive processes, with the result of the last one."""
    return Measurement(
        name,
        seconds=sum(measurement.seconds for measurement in measurements),
        cpu_seconds=sum(measurement.cpu_seconds for measurement in measurements),
        peak_bytes=max(measurement.peak_bytes for measurement in measurements),
        result=measurements[-1].result,
    )


def compare_with_peers(
    measurements: Sequence[Measurement],
    peers: Sequence[tuple[Measurement, float]],
    *,
    results: Sequence[str] = (),
    targets: Mapping[str, bool] | None = None,
) -> list[Row]:
    """Return one row per measurement of rcnn, followed by one per peer. `results` are in the same order.

    Each peer is paired with the target speed-up over it. Those and `targets` apply to `measurements[0]`.
    """
    rows = [
        Row(
            measurement,
            role="api" if measurement.name == API_NAME else "command",
            speedups={peer.name: peer.seconds / measurement.seconds for peer, _ in peers},
        )
        for measurement in measurements
    ]
    speed_targets = {
        f"{target:g}x {peer.name}": rows[0].speedups[peer.name] >= target for peer, target in peers
    }
    rows[0] = replace(rows[0], targets={**speed_targets, **(targets or {})})
    rows += [Row(peer, role="peer") for peer, _ in peers]
    if results:
        rows = [replace(row, result=result) for row, result in zip(rows, results, strict=True)]
    return rows


def format_targets(targets: Mapping[str, bool]) -> str:
    """Return each target's description with "met" or "missed", as Markdown."""
    return "; ".join(f"{target}: {'met' if is_met else '**missed**'}" for target, is_met in targets.items())
