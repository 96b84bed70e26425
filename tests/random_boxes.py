"""Seeded boxes and labels for property tests."""

import numpy as np

from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.ops.boxes import as_boxes


def generate_boxes(rng, count, width, height, min_size=1.0):
    """Return `(count, 4)` boxes inside the image, with sides of at least `min_size` pixels."""
    corners = rng.uniform(0, (width - min_size, height - min_size), (count, 2))
    return as_boxes(np.hstack([corners, rng.uniform(corners + min_size, (width, height))]))


def create_truth(boxes, labels=None, crowds=()):
    """Return a `GroundTruth` without difficult objects. Labels default to 0, and crowds have label 0."""
    boxes = as_boxes(boxes)
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels, np.int64)
    return GroundTruth(
        boxes, labels, np.zeros(len(boxes), bool), as_boxes(crowds), np.zeros(len(crowds), np.int64)
    )
