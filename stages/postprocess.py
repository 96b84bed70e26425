"""From regions to detections.

1. Score every proposal for every class, and discard those that the background SVM rejects.
2. Regress one box per proposal and class, and clip it to the image.
3. Calibrate the scores to probabilities.
4. Apply non-maximum suppression (NMS) within each class, and optionally box voting.
"""

from dataclasses import dataclass

import numpy as np

from rcnn.stages.common.components import NMS_METHODS
from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.common.structures import Detections, Regions, select_features
from rcnn.stages.ops.box_coder import decode_boxes
from rcnn.stages.ops.boxes import as_boxes, box_area, clip_boxes_to_image
from rcnn.stages.ops.classifier import Classifier
from rcnn.stages.ops.plugin_outputs import parse_nms_result
from rcnn.stages.ops.regressor import Regressor
from rcnn.stages.ops.voting import vote_boxes

# Without `detect.limit`, a class keeps every detection that passes the score threshold, and at least this
# many per image: average precision needs the low-scoring tail.
MIN_DETECTIONS_PER_CLASS = 100
# The score threshold of evaluation.
EVALUATION_THRESHOLD = 0.01


@dataclass(frozen=True)
class Predictions:
    """The regions of one image that were not discarded as background.

    `boxes` are `(n, 4)` proposals, `scores` their `(n, classes)` uncalibrated scores, and `deltas` their
    `(n, classes, 4)` regression outputs. `background_boxes` are the discarded proposals.
    """

    boxes: np.ndarray
    scores: np.ndarray
    deltas: np.ndarray
    background_boxes: np.ndarray


@dataclass(frozen=True)
class Predictor:
    """The last part of every model: `postprocess(predict(regions), ...)` gives an image's detections."""

    classifier: Classifier
    regressor: Regressor
    settings: DetectSettings

    def predict(self, regions: Regions) -> Predictions:
        """Score all regions of one image, and regress those that are not discarded as background."""
        scores, is_background = self.classifier.classify(regions.classifier_features)
        keep = ~is_background
        deltas = self.regressor.predict_deltas(select_features(regions.regressor_features, keep))
        return Predictions(regions.boxes[keep], scores[keep], deltas, regions.boxes[is_background])

    def postprocess(
        self,
        predictions: Predictions,
        width: int,
        height: int,
        *,
        apply_regression: bool = True,
        score_threshold: float = EVALUATION_THRESHOLD,
    ) -> Detections:
        """Return the detections in an image of `width` x `height` pixels, by descending score.

        Labels are class indices, and scores are probabilities. Only an explicit `settings.limit` drops a
        detection that scores at least `score_threshold`. The result includes some that score less.
        """
        scores = predictions.scores
        boxes = as_boxes(predictions.boxes)
        if apply_regression:
            boxes = decode_boxes(boxes, predictions.deltas.swapaxes(0, 1))
        # From here on, `boxes` are `(classes, n, 4)`.
        boxes = np.broadcast_to(clip_boxes_to_image(boxes, width, height), (*scores.T.shape, 4)).copy()

        # The final scores, which are NaN where NMS has removed the box.
        final_scores = np.full(boxes.shape[:2], np.nan)
        for label in np.flatnonzero(self.classifier.trained):
            nonempty = np.flatnonzero(box_area(boxes[label]) > 0)
            class_boxes = boxes[label].take(nonempty, axis=0)
            class_scores = scores[nonempty, label]
            probabilities = self.classifier.calibrate_scores(class_scores, label)
            keep, kept_scores = self._select_detections(class_boxes, probabilities, score_threshold)
            final_scores[label, nonempty[keep]] = kept_scores
            if self.settings.vote < 1:
                log_odds = self.classifier.slope[label] * class_scores
                voted = vote_boxes(class_boxes, log_odds, keep, iou_threshold=self.settings.vote)
                boxes[label, nonempty[keep]] = clip_boxes_to_image(voted, width, height)

        labels, regions = np.nonzero(~np.isnan(final_scores))
        detections = Detections(boxes[labels, regions], labels, final_scores[labels, regions])
        return detections[np.argsort(-detections.scores, kind="stable")]

    def _select_detections(
        self, boxes: np.ndarray, scores: np.ndarray, score_threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one class's kept indices and descending scores. NMS stops early unless it is crowded."""
        count = self.settings.limit or MIN_DETECTIONS_PER_CLASS
        keep, kept_scores = self._apply_nms(boxes, scores, max_count=count)
        if self.settings.limit is None and len(keep) >= count and kept_scores[count - 1] >= score_threshold:
            if len(keep) == count:
                keep, kept_scores = self._apply_nms(boxes, scores, max_count=None)
            count = int(np.count_nonzero(kept_scores >= score_threshold))
        return keep[:count], kept_scores[:count]

    def _apply_nms(
        self, boxes: np.ndarray, scores: np.ndarray, *, max_count: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `detect.nms_method`, which may stop after `max_count` boxes."""
        if not len(boxes):
            return np.empty(0, np.int64), scores
        method = NMS_METHODS.get(self.settings.nms_method)
        # The method gets copies, which it may overwrite.
        result = method(boxes.copy(), scores.copy(), settings=self.settings, max_count=max_count)
        return parse_nms_result(result, len(boxes), method) if method.is_plugin else result
