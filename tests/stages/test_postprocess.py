import subprocess
import sys

import numpy as np
import pytest
from scipy.special import expit

from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.common.structures import ArrayFeatures, Regions
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.classifier import Classifier
from rcnn.stages.ops.regressor import Regressor
from rcnn.stages.postprocess import Predictions, Predictor

CLASSIFIER = Classifier(
    None, None, None, np.array([True, True, False]), np.ones(3), np.array([0.0, 1.0, 0.0])
)
PROPOSALS = as_boxes([[0, 0, 20, 20], [2, 0, 22, 20], [40, 0, 60, 20], [80, 30, 100, 50]])
SCORES = np.array([[3, 0, 9], [2, 2.5, 9], [1, -1, 9], [0, 5, 9]], np.float32)


def postprocess(proposals, scores, deltas, width, height, settings, **options):
    predictions = Predictions(proposals, scores, deltas, as_boxes([]))
    predictor = Predictor(CLASSIFIER, None, settings)
    return predictor.postprocess(predictions, width, height, apply_regression=deltas is not None, **options)


def test_postprocess_suppresses_per_class_and_limits_after_nms():
    detections = postprocess(PROPOSALS, SCORES, None, 100, 50, DetectSettings(limit=2))
    assert detections.labels.tolist() == [1, 0, 1, 0]
    assert detections.boxes.tolist() == PROPOSALS[[3, 0, 1, 2]].tolist()
    assert detections.scores == pytest.approx(expit([4, 3, 1.5, 1]))


@pytest.mark.parametrize(
    ("limit", "score_threshold", "expected_count"),
    [(None, 0.3, 252), (None, 0, 400), (None, 1, 100), (7, 0, 7)],
)
def test_postprocess_drops_passing_detections_only_with_explicit_limit(
    limit, score_threshold, expected_count
):
    proposals = as_boxes([[10 * index, 0, 10 * index + 8, 8] for index in range(400)])
    scores = np.where(np.arange(400)[:, None] < 252, 3, -9).repeat(3, axis=1).astype(np.float32)
    settings = DetectSettings(limit=limit)
    detections = postprocess(proposals, scores, None, 4000, 8, settings, score_threshold=score_threshold)
    assert np.count_nonzero(detections.labels == 0) == expected_count


def test_predict_skips_background_regions():
    class RecordingFeatures(ArrayFeatures):
        def read_rows(self, indices):
            regressed_indices.extend(indices)
            return super().read_rows(indices)

    regressed_indices = []
    values = np.float32([[1, 0.5], [2, 3], [3, 1.5], [4, 1.6]])
    classifier = Classifier(
        *(np.float32([[1, 0]]), np.zeros(1), np.array(False), np.ones(1, bool), np.ones(1), np.zeros(1)),
        background_weights=np.float32([[0, 1]]),
        background_bias=np.float32([0.5]),
        background_bound=np.float32([2]),
    )
    regressor = Regressor(np.ones((1, 4, 2), np.float32), np.zeros((1, 4), np.float32))
    regions = Regions(PROPOSALS, ArrayFeatures(values), RecordingFeatures(values))
    predictions = Predictor(classifier, regressor, DetectSettings()).predict(regions)
    assert regressed_indices == [0, 2]
    assert predictions.scores.tolist() == [[1], [3]]
    assert predictions.deltas[:, 0, 0].tolist() == [1.5, 4.5]
    assert predictions.background_boxes.tolist() == PROPOSALS[[1, 3]].tolist()


def test_postprocess_regresses_and_clips_before_nms():
    deltas = np.zeros((4, 3, 4), np.float32)
    deltas[:, 0, 0] = [-0.5, 0, -1.9, 2]
    detections = postprocess(PROPOSALS, SCORES, deltas, 100, 50, DetectSettings(nms=0.4))
    assert detections.boxes[detections.labels == 0].tolist() == [[0, 0, 10, 20], [2, 0, 22, 20]]
    assert detections.boxes.dtype == np.float32


@pytest.mark.parametrize("deltas", [None, np.zeros((0, 3, 4), np.float32)])
def test_postprocess_accepts_no_proposals(deltas):
    detections = postprocess(PROPOSALS[:0], SCORES[:0], deltas, 1, 1, DetectSettings())
    assert detections.boxes.shape == (0, 4)


def test_detection_modules_import_no_training_library():
    libraries = {"torch", "sklearn", "pycocotools", "scipy.optimize", "scipy.linalg"}
    modules = "rcnn.stages.postprocess, rcnn.stages.proposals, rcnn.stages.ops.pca"
    code = f"import sys, {modules}; print(*{libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
