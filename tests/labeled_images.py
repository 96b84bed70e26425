"""Synthetic training images for the classifiers' tests."""

import numpy as np

from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.common.structures import ArrayFeatures, GroundTruth, LabeledRegions
from rcnn.stages.ops.boxes import as_boxes, box_iou
from rcnn.stages.postprocess import Predictions, Predictor

NO_BOXES = as_boxes([])
NO_LABELS = np.empty(0, int)


def generate_image(rng, labels, feature_count=48, proposals=80, noise=1.0):
    """Return an image whose regions carry a class's signal in proportion to their squared IoU with it."""
    labels = np.array(labels, int)
    corners = rng.uniform(0, 300, (proposals + len(labels), 2))
    boxes = as_boxes(np.hstack([corners, corners + rng.uniform(40, 120, corners.shape)]))
    objects = boxes[proposals:]
    jittered = np.repeat(objects, 4, axis=0)[:proposals]
    boxes[: len(jittered)] = jittered + rng.normal(0, 4, jittered.shape)
    class_patterns = np.array(
        [np.random.default_rng(label).random(feature_count) < 0.2 for label in labels]
    ).reshape(-1, feature_count)
    features = noise * np.maximum(rng.normal(-0.3, 1, (len(boxes), feature_count)), 0)
    features += box_iou(boxes, objects) ** 2 @ (class_patterns * rng.uniform(0, 2.5, class_patterns.shape))
    ground_truth = GroundTruth(objects, labels, rng.random(len(labels)) < 0.1, NO_BOXES, NO_LABELS)
    return LabeledRegions(boxes, ground_truth, ArrayFeatures(features.astype(np.float32)))


def generate_images(count, class_count=3, seed=0, **options):
    rng = np.random.default_rng(seed)
    return [
        generate_image(rng, rng.integers(class_count, size=index % 4), **options) for index in range(count)
    ]


def detect_objects(classifier, image):
    count = len(image.boxes) - len(image.ground_truth.boxes)
    scores = classifier.compute_scores(image.features)[:count]
    predictions = Predictions(image.boxes[:count], scores, None, NO_BOXES)
    return Predictor(classifier, None, DetectSettings()).postprocess(
        predictions, 500, 500, apply_regression=False
    )
