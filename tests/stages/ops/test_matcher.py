import numpy as np
import pytest
import torch
from random_boxes import create_truth, generate_boxes
from torchvision.models.detection import _utils as torchvision_utils
from torchvision.ops import box_iou

from rcnn.stages.ops.anchors import compute_anchor_shapes, generate_anchors
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.matcher import BACKGROUND, IGNORED, Matcher, label_regions, sample_regions

RPN_MATCHER = Matcher(0.7, 0.3, allow_low_quality_matches=True)


@pytest.mark.parametrize("seed", range(5))
def test_matcher_agrees_with_torchvision(seed):
    ground_truth = create_truth(generate_boxes(np.random.default_rng(seed), 4, 320, 240, 8))
    anchors = generate_anchors(compute_anchor_shapes((32, 64, 128), (0.5, 1, 2)), (15, 20), 320, 240)
    labels, object_indices = RPN_MATCHER(anchors, ground_truth)

    # Rounding makes the ties between anchors exact.
    ious = box_iou(torch.from_numpy(ground_truth.boxes).double(), torch.from_numpy(anchors).double())
    matches = torchvision_utils.Matcher(0.7, 0.3, allow_low_quality_matches=True)(
        ious.round(decimals=5)
    ).numpy()
    assert np.array_equal(labels, np.select([matches >= 0, matches == -1], [1, BACKGROUND], IGNORED))
    assert np.array_equal(object_indices[matches >= 0], matches[matches >= 0])


def test_matcher_needs_an_overlap_for_a_low_quality_match():
    assert RPN_MATCHER(as_boxes([40, 40, 60, 60]), create_truth([[0, 0, 5, 5]]))[0] == [BACKGROUND]


def test_label_regions_takes_the_class_of_the_best_object():
    ground_truth = create_truth([[0, 0, 10, 10], [2, 0, 12, 10]], [0, 4])
    boxes = as_boxes([[0, 0, 10, 5], [0, 0, 10, 4.9], [2, 0, 11, 10], [50, 50, 60, 60]])
    assert label_regions(boxes, ground_truth, positive_iou=0.5).tolist() == [1, 0, 5, 0]


def test_label_regions_ignores_background_in_crowds():
    ground_truth = create_truth([[0, 0, 10, 10]], [2], crowds=[[0, 0, 40, 40]])
    boxes = as_boxes([[0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]])
    assert label_regions(boxes, ground_truth, positive_iou=0.5).tolist() == [3, -1, 0]


def test_label_regions_accepts_empty_inputs():
    assert label_regions(as_boxes([0, 0, 5, 5]), create_truth([]), positive_iou=0.5).tolist() == [0]
    assert label_regions(as_boxes([]), create_truth([0, 0, 5, 5]), positive_iou=0.5).shape == (0,)


@pytest.mark.parametrize(("positive_count", "expected"), [(5, 5), (300, 128)])
def test_sample_regions_fills_the_batch_with_background(positive_count, expected):
    rng = np.random.default_rng(0)
    labels = rng.permutation([1] * positive_count + [BACKGROUND] * 900 + [IGNORED] * 900)
    indices = sample_regions(labels, rng, batch_size=256, max_positives=128)
    assert len(set(indices)) == 256
    assert labels[indices].tolist() == [1] * expected + [BACKGROUND] * (256 - expected)
