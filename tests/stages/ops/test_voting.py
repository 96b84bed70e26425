import numpy as np
import torch
from random_boxes import generate_boxes
from torchvision.ops import box_iou

from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.voting import vote_boxes


def test_vote_boxes_weights_by_odds_ratio():
    boxes = as_boxes([[0, 0, 30, 30], [3, 0, 33, 30], [100, 0, 130, 30]])
    voted = vote_boxes(boxes, np.log([2, 1, 50]), np.array([2, 0]), iou_threshold=0.5)
    np.testing.assert_allclose(voted, [[100, 0, 130, 30], [1, 0, 31, 30]], atol=1e-4)


def test_vote_boxes_matches_reference():
    rng = np.random.default_rng(0)
    boxes = generate_boxes(rng, 300, 60, 60, 10)
    log_odds = 30 * rng.standard_normal(300)
    keep = rng.permutation(300)[:40]
    is_voter = box_iou(torch.from_numpy(boxes[keep]), torch.from_numpy(boxes)).numpy() >= 0.45
    weights = is_voter * np.exp(np.minimum(log_odds - log_odds[keep, None], 0))
    expected = weights @ boxes / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(vote_boxes(boxes, log_odds, keep, iou_threshold=0.45), expected, atol=1e-3)
