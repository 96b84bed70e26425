"""Metrics and detections as lines of text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rcnn.config.loader import format_setting_value
from rcnn.engine.progress import format_count
from rcnn.stages.metrics import COCO_MAX_DETECTIONS

# The result of `Metrics.to_dict`.
type MetricsDict = Mapping[str, Any]

_METRIC_TITLES = {"voc07": "VOC 2007", "voc": "VOC all-point", "coco": "COCO"}
_COMPARISON_COLUMNS = ("mAP", "without regression", "VOC all-point", "COCO", "objects", "mAP interval")


def format_fraction(value: float | None) -> str:
    """Return a metric with three decimals, or a dash of the same width."""
    return "  -  " if value is None else f"{value:.3f}"


def format_percent(value: float | None) -> str:
    """Return a metric in [0, 1] as a percentage with one decimal."""
    return "-" if value is None else f"{100 * value:.1f}"


def format_metrics(metrics: MetricsDict) -> list[str]:
    """Return what `rcnn evaluate` prints."""
    return [*format_ap_table(metrics), *format_metrics_summary(metrics)]


def format_ap_table(metrics: MetricsDict) -> Iterator[str]:
    """Yield the AP per class. The name comes last, where its width does not affect the alignment."""
    baseline = metrics.get("without_regression")

    def format_row(name: str, prefix: str, values: MetricsDict, baseline_values: MetricsDict | None) -> str:
        row = ""
        for metric in _METRIC_TITLES:
            cell = format_fraction(values[prefix + metric])
            if baseline_values:
                cell += f" ({format_fraction(baseline_values[prefix + metric])})"
            row += f"{cell:<15}"
        return f"{row}{values['objects']:>7}  {name}"

    yield "Average precision, with box regression (and without)" if baseline else "Average precision"
    yield "".join(f"{title:<15}" for title in _METRIC_TITLES.values()) + "objects  class"
    for name, values in metrics["classes"].items():
        yield format_row(name, "ap_", values, baseline and baseline["classes"][name])
    yield format_row("(mAP)", "map_", metrics, baseline)


def format_metrics_summary(
    metrics: MetricsDict, *, format_value: Callable[[float], str] = format_fraction
) -> Iterator[str]:
    """Yield the lines that qualify `metrics`. The last has the object count and the bootstrap interval."""
    yield from _format_detection_cap(metrics)
    objects = format_count(metrics["objects"], "object")
    line = f"Evaluated on {objects} in {format_count(metrics['images'], 'image')}"
    if interval := metrics["map_voc07_interval"]:
        if interval["low"] < interval["high"]:
            bounds = f"{format_value(interval['low'])} to {format_value(interval['high'])}"
            line += f"; {interval['level']:.0%} bootstrap interval of the VOC 2007 mAP: {bounds}"
        if not interval["reliable"]:
            line += ". The set is too small for a reliable interval: other images may score differently"
    yield f"{line}."


def format_comparison(runs: Sequence[MetricsDict]) -> Iterator[str]:
    """Yield the result of `tabulate_comparison` as Markdown."""
    rows, footnotes = tabulate_comparison(runs)
    yield from format_markdown_table(rows)
    for footnote in footnotes:
        yield from ("", footnote)


def tabulate_comparison(runs: Sequence[MetricsDict]) -> tuple[list[list[str]], list[str]]:
    """Return a table in percent, and its footnotes. Each run has `settings`, and metrics or `not_run`."""
    errors = list(dict.fromkeys(run["not_run"] for run in runs if "not_run" in run))
    rows = [[*runs[0]["settings"], *_COMPARISON_COLUMNS]]
    footnotes = [f"({index + 1}) {error}" for index, error in enumerate(errors)]
    for run in runs:
        if "not_run" in run:
            cells = [f"not run ({errors.index(run['not_run']) + 1})", *[""] * (len(_COMPARISON_COLUMNS) - 1)]
        else:
            values = run["map_voc07"], run["without_regression"]["map_voc07"], run["map_voc"], run["map_coco"]
            cells = [
                *map(format_percent, values),
                f"{run['objects']:,}",
                _format_interval(run["map_voc07_interval"]),
            ]
            footnotes += _format_detection_cap(run)
        settings = run["settings"].values()
        rows.append([value if isinstance(value, str) else format_setting_value(value) for value in settings])
        rows[-1] += cells
    return rows, list(dict.fromkeys(footnotes))


def format_markdown_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of an aligned table, whose first row is the header."""
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def format_detections(
    record: Mapping[str, Any], best: Mapping[str, Any] | None, *, threshold: float
) -> Iterator[str]:
    """Yield one image's table. `best` is its top detection, whether or not that reaches `threshold`."""
    yield f"{record['image']} ({record['width']} x {record['height']})"
    if not record["detections"]:
        hint = f" The best is {best['label']} at {best['score']:.3f}; --threshold shows more." if best else ""
        yield f"  Nothing scores {threshold:g} or more.{hint}"
        return
    yield "  score     x1     y1     x2     y2  label"
    for detection in record["detections"]:
        coordinates = "".join(f"{value:7.0f}" for value in detection["box"])
        yield f"  {detection['score']:.3f}{coordinates}  {detection['label']}"


def _format_interval(interval: Mapping[str, Any] | None) -> str:
    if interval is None:
        return "-"
    if not interval["reliable"]:
        return "set too small"
    return f"{format_percent(interval['low'])} to {format_percent(interval['high'])}"


def _format_detection_cap(metrics: MetricsDict) -> Iterator[str]:
    """Yield a line if COCO AP was computed with more than the standard `maxDets`."""
    if metrics["coco_max_detections"] > COCO_MAX_DETECTIONS:
        yield (
            f"COCO AP counts up to {metrics['coco_max_detections']:,} detections per class and image, "
            f"not the standard {COCO_MAX_DETECTIONS}, because an image has more objects of one class."
        )
