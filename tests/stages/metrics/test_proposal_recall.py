import numpy as np
import pytest

from rcnn.stages.metrics.proposal_recall import (
    compute_best_overlaps,
    compute_mabo,
    compute_proposal_ranks,
    compute_recall,
)


def test_proposal_metrics_match_closed_forms():
    ground_truth = [[0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]]
    overlaps = compute_best_overlaps(
        np.float32([[0, 0, 10, 10], [0, 0, 5, 5], [20, 0, 25, 10]]), np.float32(ground_truth)
    )
    assert overlaps.tolist() == [1, 0.5, 0]
    assert compute_recall(overlaps) == pytest.approx(2 / 3)
    assert compute_recall(overlaps, iou_threshold=0.7) == pytest.approx(1 / 3)
    assert compute_mabo(overlaps, np.array([7, 2, 2])) == pytest.approx((1 + 0.25) / 2)


def test_proposal_metrics_are_zero_for_empty_inputs():
    no_boxes = np.empty((0, 4))
    one_box = np.float32([[0, 0, 5, 5]])
    assert compute_best_overlaps(no_boxes, one_box).tolist() == [0]
    overlaps = compute_best_overlaps(one_box, no_boxes)
    assert (overlaps.shape, compute_recall(overlaps), compute_mabo(overlaps, np.empty(0, int))) == (
        (0,),
        0,
        0,
    )


def test_compute_proposal_ranks_counts_from_one():
    proposals = np.float32([[50, 50, 60, 60], [0, 0, 10, 10], [0, 0, 10, 10]])
    objects = np.float32([[0, 0, 10, 10], [20, 0, 30, 10]])
    assert compute_proposal_ranks(proposals, objects).tolist() == [2, np.inf]
    assert compute_proposal_ranks(proposals[:0], objects).tolist() == [np.inf, np.inf]
