"""The report's template variables about the evaluation split: precision, proposal recall, and errors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.types import Sample
from rcnn.reporting.report.charts import Line, create_line_chart, format_polyline
from rcnn.reporting.report.thumbnails import Thumbnail
from rcnn.reporting.tables import format_metrics_summary, format_percent
from rcnn.stages.common.settings import DEFAULT_SCORE_THRESHOLD
from rcnn.stages.common.structures import Detections
from rcnn.stages.metrics import error_analysis
from rcnn.stages.metrics.error_analysis import MATCH_IOU_THRESHOLD, DetectionType
from rcnn.stages.metrics.proposal_recall import compute_proposal_ranks
from rcnn.stages.metrics.voc import compute_precision_recall
from rcnn.stages.ops.boxes import box_area
from rcnn.store.hdf5 import read_arrays, read_attribute, read_boxes

GALLERY_SIZE = 12
_RECALL_IOU_THRESHOLDS = (MATCH_IOU_THRESHOLD, 0.7)
# The title and description of each type of false positive.
_ERROR_TYPES = {
    DetectionType.LOCALIZATION: ("Poor localization", "The class is correct, but the IoU is in [0.1, 0.5)."),
    DetectionType.DUPLICATE: ("Duplicate", "A higher-scoring detection matches the same object."),
    DetectionType.OTHER_CLASS: ("Other class", "The box overlaps only objects of other classes."),
    DetectionType.BACKGROUND: (
        "Background",
        "The box overlaps no labeled object. Check for missing labels.",
    ),
}
# The title of each stage, and the errors that are attributed to it.
_STAGE_ERRORS = {
    "proposals": ("The proposals", "objects that no proposal covers"),
    "classifier": ("The classifier", "high scores on background or other classes, and missed objects"),
    "regression": ("Box regression", "boxes of the correct class with an IoU below 0.5"),
    "nms": ("Non-maximum suppression", "duplicate detections"),
}


class EvaluationSection:
    """Reads the `evaluate` artifact, and the proposal artifact of each of `samples`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        evaluation_path: str,
        proposal_paths: Sequence[str],
    ) -> None:
        self._samples = samples
        self._classes = classes
        self._metrics = read_attribute(evaluation_path, "summary")
        table = read_arrays(evaluation_path, "detections")
        bounds = np.searchsorted(table.pop("photos"), np.arange(len(samples) + 1))
        detections = [Detections(**table)[start:stop] for start, stop in pairwise(bounds)]
        truths = [create_ground_truth(sample, classes) for sample in samples]

        ranks: dict[float, list[np.ndarray]] = {threshold: [] for threshold in _RECALL_IOU_THRESHOLDS}
        self._max_proposal_count = 1
        for truth, proposals in zip(truths, map(read_boxes, proposal_paths), strict=True):
            self._max_proposal_count = max(self._max_proposal_count, len(proposals))
            for threshold in ranks:
                ranks[threshold].append(
                    compute_proposal_ranks(proposals, truth.boxes, iou_threshold=threshold)
                )
        self._detections, self._objects = error_analysis.build_tables(
            detections, truths, ranks[MATCH_IOU_THRESHOLD]
        )
        is_evaluated = ~self._objects["difficult"]
        self._evaluated_objects = self._objects[is_evaluated]
        self._sorted_ranks = {
            threshold: np.sort(np.concatenate(ranks[threshold])[is_evaluated]) for threshold in ranks
        }

    def get_variables(self) -> dict[str, Any]:
        """Return the template variables of the sections on the evaluation split."""
        gains = error_analysis.compute_map_gains(self._detections, self._objects)
        return {
            "metrics": self._metrics,
            "metrics_summary": " ".join(format_metrics_summary(self._metrics, format_value=format_percent)),
            "curves": {name: self._format_pr_curve(label) for label, name in enumerate(self._classes)},
            "stage_gains": [
                (*_STAGE_ERRORS[stage], gains[stage])
                for stage in sorted(gains, key=lambda stage: -gains[stage])
            ],
            "threshold": DEFAULT_SCORE_THRESHOLD,
            **self._get_recall_variables(),
            **self._get_false_positive_variables(),
            **self._get_missed_object_variables(),
        }

    def _format_pr_curve(self, label: int) -> str:
        """Return the interpolated curve, whose area is the all-point AP."""
        match_labels = self._detections["match_label"][self._detections["label"] == label]
        precision, recall = compute_precision_recall(
            match_labels, int(np.sum(self._evaluated_objects["label"] == label))
        )
        interpolated = np.maximum.accumulate(precision[::-1])[::-1]
        return format_polyline(np.r_[0, 0, np.repeat(recall, 2)], np.r_[0, np.repeat(interpolated, 2), 0])

    def _get_recall_variables(self) -> dict[str, Any]:
        counts = np.unique(np.geomspace(1, self._max_proposal_count, 80).round())
        lines = [
            Line(f"IoU {threshold}", counts, np.searchsorted(ranks, counts, "right") / max(len(ranks), 1))
            for threshold, ranks in self._sorted_ranks.items()
        ]
        uncovered = _sort_by_area(self._evaluated_objects[np.isinf(self._evaluated_objects["rank"])])
        return {
            "recall_chart": create_line_chart(
                "Proposal recall", "proposals per image", lines, y_max=1, log_x=True
            ),
            "uncovered_count": len(uncovered),
            "uncovered_gallery": [
                self._create_object_thumbnail(
                    row, "{:.0f} × {:.0f} px".format(*row["box"][2:] - row["box"][:2])
                )
                for row in uncovered[:GALLERY_SIZE]
            ],
        }

    def _get_false_positive_variables(self) -> dict[str, Any]:
        top_detections = error_analysis.select_top_detections(self._detections, self._objects)
        error_types = []
        for error_type, (title, description) in _ERROR_TYPES.items():
            rows = top_detections[top_detections["type"] == error_type]
            error_types.append(
                (
                    title,
                    description,
                    len(rows),
                    list(map(self._create_detection_thumbnail, rows[:GALLERY_SIZE])),
                )
            )
        return {
            "top_count": len(top_detections),
            "true_positive_count": int(np.sum(top_detections["type"] == DetectionType.TRUE_POSITIVE)),
            "error_types": error_types,
        }

    def _get_missed_object_variables(self) -> dict[str, Any]:
        def format_cause(row: np.void) -> str:
            if row["score"] >= 0:
                return f"scores only {row['score']:.2f}"
            return "no proposal" if np.isinf(row["rank"]) else "no matching detection"

        missed = _sort_by_area(
            self._evaluated_objects[self._evaluated_objects["score"] < DEFAULT_SCORE_THRESHOLD]
        )
        return {
            "missed_count": len(missed),
            "missed_gallery": [
                self._create_object_thumbnail(row, format_cause(row)) for row in missed[:GALLERY_SIZE]
            ],
        }

    def _create_object_thumbnail(self, row: np.void, note: str) -> Thumbnail:
        return Thumbnail(
            self._samples[row["image"]], f"{self._classes[row['label']]}, {note}", object_box=row["box"]
        )

    def _create_detection_thumbnail(self, row: np.void) -> Thumbnail:
        caption = f"{self._classes[row['label']]} {row['score']:.2f}"
        if row["type"] == DetectionType.OTHER_CLASS:
            caption += f", on {self._classes[self._objects['label'][row['object']]]}"
        object_box = self._objects["box"][row["object"]] if row["object"] >= 0 else None
        return Thumbnail(self._samples[row["image"]], caption, row["box"], object_box)


def _sort_by_area(objects: np.ndarray) -> np.ndarray:
    return objects[np.argsort(-box_area(objects["box"]), kind="stable")]
