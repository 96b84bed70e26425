"""Matching of one image's detections to its ground truth, by the rules of PASCAL VOC."""

import numpy as np

from rcnn.stages.common.structures import Detections, GroundTruth
from rcnn.stages.ops.boxes import box_iou, get_crowd_mask

# Match labels.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1


def compute_same_class_iou(detections: Detections, ground_truth: GroundTruth) -> np.ndarray:
    """Return the float64 `(detections, objects)` IoU, with -1 where the classes differ."""
    ious = box_iou(detections.boxes.astype(np.float64), ground_truth.boxes.astype(np.float64))
    return np.where(detections.labels[:, None] == ground_truth.labels, ious, -1)


def match_detections(
    detections: Detections, ground_truth: GroundTruth, *, iou_threshold: float = 0.5
) -> np.ndarray:
    """Return the int8 `(n,)` match labels of `detections`, in their given order.

    A detection matches the object of its class with the highest IoU, if that is at least `iou_threshold`.
    An object's top-scoring match is a `TRUE_POSITIVE` (ties go to the lower index). Matches of a difficult
    object are `IGNORED`. Any other detection is a `FALSE_POSITIVE`, or `IGNORED` within a crowd of its class.
    """
    match_labels = np.full(len(detections), FALSE_POSITIVE, np.int8)
    is_same_class = detections.labels[:, None] == ground_truth.crowd_labels
    in_crowd = get_crowd_mask(detections.boxes, ground_truth.crowd_boxes) & is_same_class
    match_labels[in_crowd.any(axis=1)] = IGNORED
    if len(ground_truth.boxes):
        ious = compute_same_class_iou(detections, ground_truth)
        matches = np.flatnonzero(ious.max(axis=1) >= iou_threshold)
        matches = matches[np.argsort(-detections.scores[matches], kind="stable")]
        object_indices = ious[matches].argmax(axis=1)
        _, first_matches = np.unique(object_indices, return_index=True)
        match_labels[matches[first_matches]] = TRUE_POSITIVE
        match_labels[matches[ground_truth.difficult[object_indices]]] = IGNORED
    return match_labels
