"""`Metrics`: the result of an evaluation."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rcnn.engine.html_table import format_html_table
from rcnn.engine.progress import format_count
from rcnn.store.hdf5 import read_arrays, read_attribute

# The result of `compute_pr_curves`.
type CurveTable = Mapping[str, np.ndarray]

_DISPLAYED_METRICS = {"voc07": "AP, VOC 2007", "voc": "AP, VOC all-point", "coco": "AP, COCO"}


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassMetrics:
    """One class's average precisions in [0, 1], which are None if it has no objects.

    `precision`, `recall` and `scores` are its precision-recall curve at IoU 0.5: float64 `(k,)` arrays with
    one element per true positive, by descending score.
    """

    ap_voc07: float | None
    ap_voc: float | None
    ap_coco: float | None
    ap_coco50: float | None
    ap_coco75: float | None
    object_count: int
    detection_count: int
    precision: np.ndarray
    recall: np.ndarray
    scores: np.ndarray

    def __repr__(self) -> str:
        return f"ClassMetrics({_format_fields(self, 'ap_')}, object_count={self.object_count})"


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The mean average precisions in [0, 1] of the classes that have objects, or None if none has."""

    map_voc07: float | None
    map_voc: float | None
    map_coco: float | None
    map_coco50: float | None
    map_coco75: float | None
    # The 95% bootstrap interval. None for a large set, or one without objects.
    map_voc07_interval: tuple[float, float] | None
    object_count: int
    image_count: int
    classes: dict[str, ClassMetrics] = field(compare=False)
    # The metrics of the same model without box regression.
    without_regression: "Metrics | None"
    _summary: Mapping[str, Any] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rcnn evaluate --json` prints, which has no curves."""
        return copy.deepcopy(dict(self._summary))

    def __repr__(self) -> str:
        counts = f"object_count={self.object_count}, image_count={self.image_count}"
        return f"Metrics({_format_fields(self, 'map_')}, {counts})"

    def _repr_html_(self) -> str:
        rows = [["Class", *_DISPLAYED_METRICS.values(), "Objects"]]
        for name, values in self.classes.items():
            rows.append([name, *_format_values(values, "ap_"), f"{values.object_count:,}"])
        for name, means in ("(mAP)", self), ("(mAP without box regression)", self.without_regression):
            if means:
                rows.append([name, *_format_values(means, "map_"), f"{means.object_count:,}"])
        note = f"Evaluated on {format_count(self.image_count, 'image')}."
        if interval := self._summary["map_voc07_interval"]:
            template = " {level:.0%} bootstrap interval of the VOC 2007 mAP: {low:.3f} to {high:.3f}."
            is_reliable = interval["reliable"]
            note += template.format(**interval) if is_reliable else " The set is too small for an interval."
        return format_html_table(rows, [note])


def create_metrics(
    summary: Mapping[str, Any], curves: CurveTable, unregressed_curves: CurveTable | None = None
) -> Metrics:
    """Combine the results of `evaluate_detections`, or `evaluate_with_and_without_regression`, and curves."""
    classes = {
        name: ClassMetrics(
            **{key: value for key, value in values.items() if key.startswith("ap_")},
            object_count=values["objects"],
            detection_count=values["detections"],
            **{key: curves[key][curves["labels"] == label] for key in ("precision", "recall", "scores")},
        )
        for label, (name, values) in enumerate(summary["classes"].items())
    }
    means = {key: value for key, value in summary.items() if key.startswith("map_")}
    interval = means.pop("map_voc07_interval")
    baseline = (
        create_metrics(summary["without_regression"], unregressed_curves) if unregressed_curves else None
    )
    return Metrics(
        **means,
        map_voc07_interval=interval and (interval["low"], interval["high"]),
        object_count=summary["objects"],
        image_count=summary["images"],
        classes=classes,
        without_regression=baseline,
        _summary=summary,
    )


def read_metrics(path: str, *, excluded_count: int) -> Metrics:
    """Read an `evaluate` artifact, whose split left out `excluded_count` copies of training images."""
    summary = read_attribute(path, "summary") | {"artifact": path, "excluded_training_images": excluded_count}
    return create_metrics(
        summary, read_arrays(path, "curves"), read_arrays(path, "curves_without_regression")
    )


def _format_values(metrics: Metrics | ClassMetrics, prefix: str) -> list[str]:
    values = (getattr(metrics, prefix + name) for name in _DISPLAYED_METRICS)
    return ["None" if value is None else f"{value:.3f}" for value in values]


def _format_fields(metrics: Metrics | ClassMetrics, prefix: str) -> str:
    pairs = zip(_DISPLAYED_METRICS, _format_values(metrics, prefix), strict=True)
    return ", ".join(f"{prefix}{name}={value}" for name, value in pairs)
