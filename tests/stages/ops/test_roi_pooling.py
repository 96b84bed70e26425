import numpy as np
import pytest
import torch
from random_boxes import generate_boxes
from torchvision.ops import roi_align

from rcnn.stages.common.settings import PoolSettings
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.roi_pooling import PooledFeatures

RNG = np.random.default_rng(0)
FEATURE_MAP = RNG.standard_normal((9, 13, 5), np.float32)
BOXES = np.vstack([generate_boxes(RNG, 30, 13, 9, 0.2), as_boxes([[0, 0, 13, 9], [4, 4, 4.3, 4.2]])])


def compute_roi_align(boxes, grid):
    """Return torchvision's densely sampled RoIAlign of the zero-padded map."""
    padded = torch.from_numpy(np.pad(FEATURE_MAP, ((6, 6), (6, 6), (0, 0)))).permute(2, 0, 1)[None]
    pooled = roi_align(padded, [torch.from_numpy(boxes + 6)], grid, sampling_ratio=60, aligned=True)
    return pooled.permute(0, 2, 3, 1).numpy()


def test_rows_match_roi_align():
    rows = PooledFeatures(FEATURE_MAP, BOXES, PoolSettings(grid=3, context=0)).read_rows(
        np.arange(len(BOXES))
    )
    np.testing.assert_allclose(rows.reshape(-1, 3, 3, 5), compute_roi_align(BOXES, 3), atol=2e-3)


def test_rows_add_a_ring_of_context_bins():
    rows = PooledFeatures(FEATURE_MAP, BOXES, PoolSettings(grid=4, context=0.25)).read_rows(
        np.arange(len(BOXES))
    )
    margins = np.tile(BOXES[:, 2:] - BOXES[:, :2], 2) * np.float32([-0.25, -0.25, 0.25, 0.25])
    np.testing.assert_allclose(rows.reshape(-1, 6, 6, 5), compute_roi_align(BOXES + margins, 6), atol=2e-3)


@pytest.mark.parametrize("count", [1, 8, 11])
def test_scores_equal_rows_times_weights(count):
    features = PooledFeatures(FEATURE_MAP, BOXES, PoolSettings())
    weights = RNG.standard_normal((count, 180), "f")
    expected = features.read_rows(np.arange(len(BOXES))) @ weights.T
    np.testing.assert_allclose(features.compute_scores(weights), expected, atol=1e-4)


def test_pooled_features_accept_no_boxes_and_boxes_outside_the_image():
    weights = np.ones((2, 180), np.float32)
    assert PooledFeatures(FEATURE_MAP, BOXES[:0], PoolSettings()).compute_scores(weights).shape == (0, 2)
    outside = PooledFeatures(
        FEATURE_MAP, as_boxes([[1e9, 1e9, 2e9, 2e9], [-90, -90, -80, -80]]), PoolSettings()
    )
    assert not outside.read_rows(np.arange(2)).any() and not outside.compute_scores(weights).any()
