"""COCO's average precision over objects of all sizes, computed by pycocotools.

COCO has no difficult objects. They get an area outside the evaluated range, so pycocotools ignores each of
them and the one detection that matches it. Marking them as crowds would also ignore every box inside them.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn.stages.common.structures import Detections, GroundTruth, concatenate_detections
from rcnn.stages.metrics import COCO_MAX_DETECTIONS
from rcnn.stages.ops.detection_matching import compute_same_class_iou

EVALUATED_AREA = 1
IGNORED_AREA = -1
# COCO's lowest IoU threshold, 0.5, less a margin for rounding.
MIN_MATCH_IOU = 0.499

Annotation = dict[str, Any]


class CocoEvaluator:
    """Evaluates one class at a time. `detections` and `ground_truths` have one entry per image.

    `max_detections` is COCO's `maxDets`, unless an image has more objects of one class. Then it is twice that
    count, so that false positives do not displace the last true positives.
    """

    def __init__(self, detections: Sequence[Detections], ground_truths: Sequence[GroundTruth]) -> None:
        self._ground_truths = ground_truths
        self._detections, self._image_indices = concatenate_detections(detections)
        ious = map(compute_same_class_iou, detections, ground_truths)
        self._can_match = np.concatenate([(matrix > MIN_MATCH_IOU).any(axis=1) for matrix in ious])
        max_objects = max(int(np.bincount(image.labels).max(initial=0)) for image in ground_truths)
        self.max_detections = COCO_MAX_DETECTIONS if max_objects <= COCO_MAX_DETECTIONS else 2 * max_objects

    def compute_ap(self, label: int) -> tuple[float, float, float]:
        """Return AP, AP50 and AP75 of the class `label`, which must have an object that is not difficult."""
        # pycocotools is slow, and detections below the last possible true positive do not affect the AP.
        class_mask = self._detections.labels == label
        min_score = self._detections.scores[class_mask & self._can_match].min(initial=np.inf)
        mask = class_mask & (self._detections.scores >= min_score)
        boxes = _convert_to_xywh(self._detections.boxes[mask])
        scores = self._detections.scores[mask].tolist()
        results = [
            {"image_id": image_index, "bbox": box, "score": score, "area": EVALUATED_AREA}
            for image_index, box, score in zip(self._image_indices[mask].tolist(), boxes, scores, strict=True)
        ]
        objects = list(_iterate_annotations(self._ground_truths, label))
        image_ids = {annotation["image_id"] for annotation in objects + results}

        with contextlib.redirect_stdout(io.StringIO()):
            datasets = [_index_dataset(annotations, image_ids) for annotations in (objects, results)]
            evaluation = COCOeval(*datasets, "bbox")
            evaluation.params.areaRng = [[0, np.inf]]
            evaluation.params.areaRngLbl = ["all"]
            evaluation.params.maxDets = [self.max_detections]
            evaluation.evaluate()
            evaluation.accumulate()
        # One value per IoU threshold: 0.5, 0.55, ..., 0.95.
        aps = evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1)
        return float(aps.mean()), float(aps[0]), float(aps[5])


def _iterate_annotations(ground_truths: Sequence[GroundTruth], label: int) -> Iterator[Annotation]:
    for image_id, ground_truth in enumerate(ground_truths):
        mask = ground_truth.labels == label
        areas = np.where(ground_truth.difficult[mask], IGNORED_AREA, EVALUATED_AREA)
        for box, area in zip(_convert_to_xywh(ground_truth.boxes[mask]), areas.tolist(), strict=True):
            yield {"image_id": image_id, "bbox": box, "iscrowd": 0, "area": area}
        for box in _convert_to_xywh(ground_truth.crowd_boxes[ground_truth.crowd_labels == label]):
            yield {"image_id": image_id, "bbox": box, "iscrowd": 1, "area": EVALUATED_AREA}


def _convert_to_xywh(boxes: np.ndarray) -> list[list[float]]:
    values = boxes.astype(np.float64)
    values[:, 2:] -= values[:, :2]
    return values.tolist()


def _index_dataset(annotations: list[Annotation], image_ids: set[int]) -> COCO:
    """Return a dataset of one category. Annotation IDs start at 1: pycocotools reads 0 as "no match"."""
    for annotation_id, annotation in enumerate(annotations, start=1):
        annotation.update(id=annotation_id, category_id=1)
    coco = COCO()
    images = [{"id": image_id} for image_id in image_ids]
    coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco
