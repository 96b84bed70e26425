"""Error analysis: the types of false positive (Hoiem et al., 2012), and the mAP that each stage loses."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from rcnn.stages.common.structures import Detections, GroundTruth
from rcnn.stages.metrics.voc import compute_voc_ap
from rcnn.stages.ops.boxes import box_iou
from rcnn.stages.ops.detection_matching import (
    IGNORED,
    TRUE_POSITIVE,
    compute_same_class_iou,
    match_detections,
)

# A detection is unrelated to an object below the first IoU, and matches it from the second.
BACKGROUND_IOU_THRESHOLD = 0.1
MATCH_IOU_THRESHOLD = 0.5


class DetectionType(IntEnum):
    """The outcome of a detection. If several apply, the first one counts."""

    TRUE_POSITIVE = 0
    IGNORED = 1
    DUPLICATE = 2
    LOCALIZATION = 3
    OTHER_CLASS = 4
    BACKGROUND = 5


_COMMON_COLUMNS = [("image", int), ("box", "f4", 4), ("label", int), ("score", float)]
# `object` is the row of the associated object in the object table, or -1.
DETECTION_DTYPE = np.dtype([*_COMMON_COLUMNS, ("type", int), ("match_label", int), ("object", int)])
# `score` is that of the object's true positive, or -1. `rank` is that of its first proposal, or infinity.
OBJECT_DTYPE = np.dtype([*_COMMON_COLUMNS, ("difficult", bool), ("rank", float)])


def categorize_detections(
    detections: Detections, ground_truth: GroundTruth, match_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(n,)` `DetectionType`s of one image, and the `(n,)` associated object indices, or -1."""
    # A first column of zeros represents "no object".
    class_ious = np.pad(compute_same_class_iou(detections, ground_truth), ((0, 0), (1, 0)))
    all_ious = np.pad(box_iou(detections.boxes, ground_truth.boxes), ((0, 0), (1, 0)))
    max_class_ious = class_ious.max(axis=1)
    conditions = (
        match_labels == TRUE_POSITIVE,
        match_labels == IGNORED,
        max_class_ious >= MATCH_IOU_THRESHOLD,
        max_class_ious >= BACKGROUND_IOU_THRESHOLD,
        all_ious.max(axis=1) >= BACKGROUND_IOU_THRESHOLD,
    )
    types = np.select(conditions, list(DetectionType)[:-1], DetectionType.BACKGROUND)
    columns = np.where(types == DetectionType.OTHER_CLASS, all_ious.argmax(axis=1), class_ious.argmax(axis=1))
    return types, np.where(types == DetectionType.BACKGROUND, -1, columns - 1)


def build_tables(
    per_image: Sequence[Detections],
    ground_truths: Sequence[GroundTruth],
    proposal_ranks: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return a `DETECTION_DTYPE` table by descending score, and an `OBJECT_DTYPE` table, of all images.

    Each argument has one entry per image. `proposal_ranks` come from `compute_proposal_ranks`.
    """
    detection_tables = []
    object_tables = []
    object_offset = 0
    for image, (detections, ground_truth, ranks) in enumerate(
        zip(per_image, ground_truths, proposal_ranks, strict=True)
    ):
        match_labels = match_detections(detections, ground_truth)
        types, object_indices = categorize_detections(detections, ground_truth, match_labels)
        is_true_positive = match_labels == TRUE_POSITIVE
        scores = np.full(len(ground_truth.boxes), -1.0)
        scores[object_indices[is_true_positive]] = detections.scores[is_true_positive]
        object_rows = np.where(object_indices < 0, -1, object_indices + object_offset)
        object_offset += len(ground_truth.boxes)
        detection_columns = (*vars(detections).values(), types, match_labels, object_rows)
        detection_tables.append(_create_table(DETECTION_DTYPE, image, detection_columns))
        object_columns = (ground_truth.boxes, ground_truth.labels, scores, ground_truth.difficult, ranks)
        object_tables.append(_create_table(OBJECT_DTYPE, image, object_columns))
    table = np.concatenate(detection_tables)
    return table[np.argsort(-table["score"], kind="stable")], np.concatenate(object_tables)


def select_top_detections(detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return each class's top rows of the detection table, as many as it has objects, in table order.

    Ignored detections and difficult objects are excluded. A perfect detector's rows are all true positives.
    """
    candidates = detections[detections["match_label"] != IGNORED]
    is_selected = np.zeros(len(candidates), bool)
    for label, count in enumerate(np.bincount(objects["label"][~objects["difficult"]])):
        is_selected[np.flatnonzero(candidates["label"] == label)[:count]] = True
    return candidates[is_selected]


def compute_map_gains(detections: np.ndarray, objects: np.ndarray) -> dict[str, float]:
    """Return, per stage, the gain in VOC 2007 mAP if only its errors were fixed (Bolya et al., 2020).

    The arguments come from `build_tables`. A missed object is attributed to the proposals if none covers it,
    else to the regression if it has a localization error, else to the classifier.
    """
    match_labels = detections["match_label"]
    is_evaluated = ~objects["difficult"]
    is_missed = is_evaluated & (objects["score"] < 0)
    is_covered = np.isfinite(objects["rank"])

    def ignore_types(*types: DetectionType) -> np.ndarray:
        return np.where(np.isin(detections["type"], types), IGNORED, match_labels)

    def compute_map(match_labels: np.ndarray, object_mask: np.ndarray) -> float:
        """Return the mAP over the objects in `object_mask`. A class that has none left gets an AP of 1."""
        aps = []
        for label in np.unique(objects["label"][is_evaluated]):
            mask = detections["label"] == label
            count = int(np.sum(objects["label"][object_mask] == label))
            scores = detections["score"][mask]
            aps.append(compute_voc_ap(scores, match_labels[mask], count)[0] if count else 1)
        return float(np.mean(aps or [0]))

    # With perfect regression, the top localization error on a covered, missed object is a true positive.
    is_misclassified = is_missed & is_covered
    rows = np.flatnonzero(detections["type"] == DetectionType.LOCALIZATION)
    rows = rows[is_misclassified[detections["object"][rows]]]
    recovered_objects, first_rows = np.unique(detections["object"][rows], return_index=True)
    is_misclassified[recovered_objects] = False
    localized_labels = ignore_types(DetectionType.LOCALIZATION)
    localized_labels[rows[first_rows]] = TRUE_POSITIVE

    classified_labels = ignore_types(DetectionType.OTHER_CLASS, DetectionType.BACKGROUND)
    baseline = compute_map(match_labels, is_evaluated)
    return {
        "proposals": compute_map(match_labels, is_evaluated & (is_covered | ~is_missed)) - baseline,
        "classifier": compute_map(classified_labels, is_evaluated & ~is_misclassified) - baseline,
        "regression": compute_map(localized_labels, is_evaluated) - baseline,
        "nms": compute_map(ignore_types(DetectionType.DUPLICATE), is_evaluated) - baseline,
    }


def _create_table(dtype: np.dtype, image: int, columns: Sequence[np.ndarray]) -> np.ndarray:
    return np.rec.fromarrays([np.full(len(columns[0]), image), *columns], dtype=dtype)
