import math

import numpy as np
import pytest
from experiments import compute_iou
from random_boxes import generate_boxes

from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.ops.nms import nms
from rcnn.stages.ops.soft_nms import apply_soft_nms


def test_soft_nms_decays_by_the_gaussian_of_the_iou():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    indices, scores = apply_soft_nms(boxes, np.array([0.9, 0.8, 0.6]), settings=DetectSettings())
    assert indices.tolist() == [0, 2, 1]
    assert scores == pytest.approx([0.9, 0.6, 0.8 * math.exp(-0.25 / 0.5)])


@pytest.mark.parametrize("seed", range(3))
def test_each_score_is_decayed_by_all_earlier_boxes(seed):
    rng = np.random.default_rng(seed)
    boxes = generate_boxes(rng, 80, 100, 100)
    scores = rng.uniform(size=80)
    settings = DetectSettings(soft_sigma=0.3)
    indices, decayed = apply_soft_nms(boxes, scores, settings=settings)
    ious = np.tril(compute_iou(boxes[indices], boxes[indices]), -1)
    assert sorted(indices) == list(range(80))
    assert decayed == pytest.approx(scores[indices] * np.exp(-(ious**2).sum(axis=1) / 0.3), rel=1e-4)
    assert (np.diff(decayed) <= 0).all()
    assert apply_soft_nms(boxes, scores, settings=settings, max_count=7)[0].tolist() == indices[:7].tolist()


def test_soft_nms_with_a_tiny_sigma_is_greedy_nms_at_iou_zero():
    rng = np.random.default_rng(0)
    boxes = generate_boxes(rng, 50, 100, 100)
    scores = rng.uniform(size=50)
    indices, decayed = apply_soft_nms(boxes, scores, settings=DetectSettings(soft_sigma=1e-30))
    assert indices[decayed > 0].tolist() == nms(boxes, scores, 0).tolist()
