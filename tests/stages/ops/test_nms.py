import numpy as np
import pytest
import torch
import torchvision

from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.nms import nms


@pytest.mark.parametrize("iou_threshold", [0, 0.3, 0.5, 1])
@pytest.mark.parametrize("count", [0, 1, 600])
def test_nms_matches_torchvision(iou_threshold, count):
    # Small integers give ties, empty boxes, and overlaps exactly at the threshold.
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 25, (count, 2))
    boxes = as_boxes(np.hstack([corners, corners + rng.integers(0, 11, (count, 2))]))
    scores = rng.integers(0, 50, count).astype(np.float32)
    expected = torchvision.ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), iou_threshold).tolist()
    assert nms(boxes, scores, iou_threshold).tolist() == expected
    assert nms(boxes, scores, iou_threshold, limit=7).tolist() == expected[:7]
