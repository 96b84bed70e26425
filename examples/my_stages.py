"""Replacements for three of the paper's stages. Load them with `--plugin examples/my_stages.py`."""

import numpy as np
from sklearn.linear_model import LogisticRegression

import rcnn


@rcnn.register_proposals("grid")
def propose_squares(image, sides=(72, 56, 40), steps_per_side=3):
    """Return sliding windows."""
    height, width = image.shape[:2]
    return [
        (x, y, x + side, y + side)
        for side in sides
        for y in np.arange(0, height - side / 2, side / steps_per_side)
        for x in np.arange(0, width - side / 2, side / steps_per_side)
    ]


@rcnn.register_classifier("logistic")
def create_logistic_regression(alpha=1.0):
    return LogisticRegression(alpha=alpha)


@rcnn.register_nms("center")
def suppress_by_center(boxes, scores):
    """Remove each box whose center is inside a box with a higher score."""
    centers = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    is_inside = ((boxes[:, :2] < centers) & (centers < boxes[:, 2:])).all(axis=2)
    keep = np.flatnonzero(~(is_inside & (scores > scores[:, None])).any(axis=1))
    return keep, scores[keep]
