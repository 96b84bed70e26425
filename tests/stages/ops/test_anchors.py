import numpy as np
import pytest

from rcnn.stages.ops.anchors import compute_anchor_shapes, fit_anchor_sizes, generate_anchors
from rcnn.stages.ops.boxes import box_area

RATIOS = (0.5, 1, 2)


def test_generate_anchors_centers_the_nine_shapes_on_every_position():
    shapes = compute_anchor_shapes((128, 256, 512), RATIOS)
    anchors = generate_anchors(shapes, (2, 3), 48, 32).reshape(2, 3, 9, 4)[1, 2]
    widths, heights = (anchors[:, 2:] - anchors[:, :2]).T
    np.testing.assert_allclose(box_area(anchors), np.repeat([128**2, 256**2, 512**2], 3), rtol=1e-5)
    np.testing.assert_allclose(heights / widths, RATIOS * 3, rtol=1e-5)
    np.testing.assert_allclose((anchors[:, :2] + anchors[:, 2:]) / 2, [[40, 24]] * 9, atol=1e-4)


def test_fit_anchor_sizes_follows_the_objects_within_the_image_size():
    np.testing.assert_allclose(fit_anchor_sizes(np.repeat([20, 50, 120], 100), 400, RATIOS), [20, 50, 120])
    np.testing.assert_allclose(fit_anchor_sizes(np.full(9, 14), 400, RATIOS), [10, 14, 19.6])
    sizes = fit_anchor_sizes(np.full(9, 390), 400, RATIOS)
    assert compute_anchor_shapes(sizes, RATIOS).max() == pytest.approx(360)
    assert len(set(sizes)) == 3
