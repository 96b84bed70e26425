"""Evaluation: the average precision (AP) of detections, as PASCAL VOC and COCO define it.

1. In each image, detections are matched to objects, and become true positives, false positives or ignored.
2. Per class, the detections of all images are ranked by score, which gives a precision-recall curve.
3. AP summarizes that curve: at 11 recall levels (`voc07`), over all of them (`voc`), or by COCO's protocol,
   which averages over the IoU thresholds 0.5 to 0.95 (`coco`) or takes one of them (`coco50`, `coco75`).
4. mAP is the mean over the classes that have objects.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.structures import Detections, GroundTruth, concatenate_detections
from rcnn.stages.metrics.bootstrap import ClassMatches, compute_map_interval
from rcnn.stages.metrics.coco import CocoEvaluator
from rcnn.stages.metrics.voc import compute_precision_recall, compute_voc_ap
from rcnn.stages.ops.detection_matching import TRUE_POSITIVE, match_detections

METRIC_NAMES = ("voc07", "voc", "coco", "coco50", "coco75")


def evaluate_detections(
    detections: Sequence[Detections],
    ground_truths: Sequence[GroundTruth],
    class_names: Sequence[str],
    *,
    voc_iou_threshold: float = 0.5,
) -> dict[str, Any]:
    """Return JSON-serializable metrics in [0, 1]. `detections` and `ground_truths` have one entry per image.

    The keys are `map_<metric>` for each of `METRIC_NAMES`, `map_voc07_interval` (see `compute_map_interval`),
    the counts `objects` and `images`, `coco_max_detections`, and `classes`, which maps each class name to its
    `ap_<metric>` and its counts `objects` and `detections`. Difficult objects are not counted. A class
    without objects has APs of None and is excluded from the means, which are None if no class remains.
    """
    if not len(ground_truths):
        raise RcnnError("There are no images to evaluate. Check that data.test names a non-empty split.")
    labels_per_image = [
        match_detections(image_detections, ground_truth, iou_threshold=voc_iou_threshold)
        for image_detections, ground_truth in zip(detections, ground_truths, strict=True)
    ]
    match_labels = np.concatenate(labels_per_image)
    all_detections, image_indices = concatenate_detections(detections)
    object_labels = [ground_truth.labels[~ground_truth.difficult] for ground_truth in ground_truths]
    # (images, classes)
    object_counts = np.array([np.bincount(labels, minlength=len(class_names)) for labels in object_labels])
    coco = CocoEvaluator(detections, ground_truths)

    class_matches = []
    classes: dict[str, dict[str, Any]] = {}
    for label, name in enumerate(class_names):
        rows = np.flatnonzero(all_detections.labels == label)
        object_count = int(object_counts[:, label].sum())
        aps: Sequence[float | None] = [None] * len(METRIC_NAMES)
        if object_count:
            scores = all_detections.scores[rows]
            matches = ClassMatches(scores, match_labels[rows], image_indices[rows], object_counts[:, label])
            class_matches.append(matches)
            aps = compute_voc_ap(scores, matches.match_labels, object_count) + coco.compute_ap(label)
        classes[name] = {f"ap_{metric}": ap for metric, ap in zip(METRIC_NAMES, aps, strict=True)}
        classes[name] |= {"objects": object_count, "detections": len(rows)}

    evaluated = [entry for entry in classes.values() if entry["objects"]]
    means = {
        f"map_{metric}": float(np.mean([entry[f"ap_{metric}"] for entry in evaluated])) if evaluated else None
        for metric in METRIC_NAMES
    }
    return {
        **means,
        "map_voc07_interval": compute_map_interval(class_matches),
        "objects": int(object_counts.sum()),
        "images": len(ground_truths),
        "coco_max_detections": coco.max_detections,
        "classes": classes,
    }


def evaluate_with_and_without_regression(
    regressed: Sequence[Detections],
    unregressed: Sequence[Detections],
    ground_truths: Sequence[GroundTruth],
    class_names: Sequence[str],
) -> dict[str, Any]:
    """Return the metrics of `regressed`, with those of `unregressed` under the key `without_regression`."""
    metrics = evaluate_detections(regressed, ground_truths, class_names)
    return metrics | {"without_regression": evaluate_detections(unregressed, ground_truths, class_names)}


def compute_pr_curves(
    detections: Sequence[Detections], ground_truths: Sequence[GroundTruth]
) -> dict[str, np.ndarray]:
    """Return the precision-recall curves at IoU 0.5, as the `(k,)` columns of one table.

    It has one row per true positive, by class and descending score. The columns are int64 `labels`, and
    float64 `scores`, `precision` and `recall`.
    """
    all_detections, _ = concatenate_detections(detections)
    match_labels = np.concatenate(list(map(match_detections, detections, ground_truths)))
    object_labels = np.concatenate([truth.labels[~truth.difficult] for truth in ground_truths])

    order = np.lexsort((-all_detections.scores, all_detections.labels))
    ranked = all_detections[order]
    match_labels = match_labels[order]
    true_positives = ranked[match_labels == TRUE_POSITIVE]
    precision, recall = np.empty((2, len(true_positives)))
    for label in np.unique(true_positives.labels):
        rows = true_positives.labels == label
        precision[rows], recall[rows] = compute_precision_recall(
            match_labels[ranked.labels == label], int(np.sum(object_labels == label))
        )
    return {
        "labels": true_positives.labels.astype(np.int64),
        "scores": true_positives.scores.astype(np.float64),
        "precision": precision,
        "recall": recall,
    }
