import cv2
import numpy as np
import pytest
import torch
from any_gpu import on_any_gpu

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.settings import WarpSettings
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.warp import ImagePyramid, LazyCrops, compute_crop_windows, warp_regions

SETTINGS = WarpSettings()


def create_noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def normalize(pixels):
    return (pixels.astype(np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD


@pytest.mark.parametrize("shape", [(375, 500), (40, 23), (227, 227), (1, 1), (1, 400), (500, 2)])
def test_warp_regions_without_context_matches_opencv_resize(shape):
    image = create_noise(*shape)
    crop = warp_regions(image, as_boxes([0, 0, shape[1], shape[0]]), WarpSettings(context=0))[0]
    np.testing.assert_allclose(crop, cv2.resize(normalize(image), (227, 227)), atol=1e-3)


def test_warp_regions_adds_sixteen_crop_pixels_of_context():
    for x1, y1, x2, y2 in [(50, 40, 440, 235), (100, 60, 295, 450)]:
        image = np.zeros((500, 500, 3), np.uint8)
        image[y1:y2, x1:x2] = 255
        expected = np.zeros((227, 227), bool)
        expected[16:211, 16:211] = True
        assert np.array_equal(
            warp_regions(image, as_boxes([x1, y1, x2, y2]), SETTINGS)[0, :, :, 0] > 0, expected
        )


def test_warp_regions_is_zero_outside_the_image():
    image = create_noise(195, 195)
    crop, outside_crop = warp_regions(image, as_boxes([[0, 0, 195, 195], [900, 0, 950, 50]]), SETTINGS)
    np.testing.assert_allclose(crop[16:211, 16:211], normalize(image), atol=1e-5)
    crop[16:211, 16:211] = 0
    assert not crop.any() and not outside_crop.any()


def test_warp_regions_samples_at_subpixel_positions():
    image = np.zeros((256, 256, 3), np.uint8)
    image[..., 0], image[..., 1] = np.arange(256), np.arange(256)[:, None]
    rng = np.random.default_rng(1)
    corners = rng.uniform(20, 100, (20, 2))
    boxes = as_boxes(np.hstack([corners, corners + rng.uniform(0, 130, (20, 2))]))
    fractions = (np.arange(227) + 0.5 - 16) / 195
    for (x1, y1, x2, y2), crop in zip(boxes, warp_regions(image, boxes, SETTINGS), strict=True):
        pixels = (crop * IMAGENET_STD + IMAGENET_MEAN) * 255
        np.testing.assert_allclose(pixels[7, :, 0], x1 + fractions * (x2 - x1) - 0.5, atol=1e-3)
        np.testing.assert_allclose(pixels[:, 7, 1], y1 + fractions * (y2 - y1) - 0.5, atol=1e-3)


def test_warp_regions_mirrored_flips_the_crop():
    image, boxes = create_noise(90, 120), as_boxes([[3.3, 5, 70, 88], [60, 0, 120, 41.5]])
    mirrored = warp_regions(image, boxes, SETTINGS, mirrored=True)
    np.testing.assert_allclose(mirrored, warp_regions(image, boxes, SETTINGS)[:, :, ::-1], atol=1e-5)


def test_warp_regions_samples_large_boxes_from_a_downscaled_level():
    small = create_noise(300, 400)
    large = small.repeat(2, axis=0).repeat(4, axis=1)
    box = as_boxes([10, 20, 390, 290])
    np.testing.assert_allclose(
        warp_regions(large, box * [4, 2, 4, 2], SETTINGS), warp_regions(small, box, SETTINGS), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(1600, 2400), (3, 40_000)])
def test_warp_regions_does_not_alias_in_large_images(shape):
    image = np.zeros((*shape, 3), np.uint8)
    image[:, ::2] = 255
    crop = warp_regions(image, as_boxes([0, 0, shape[1], shape[0]]), WarpSettings(context=0))
    assert np.ptp(crop[..., 0]) < 0.1


def test_compute_crop_windows_groups_boxes_by_pyramid_level():
    pyramid = ImagePyramid(create_noise(600, 1200))
    assert pyramid.get_level(0, 0) is pyramid.image
    assert pyramid.get_level(2, 0).shape == (600, 300, 3)
    boxes = as_boxes([[0, 0, 1100, 20], [0, 0, 500, 500], [0, 0, 1200, 499], [0, 0, 501, 9]])
    levels = [
        (source.shape[:2], indices.tolist())
        for source, indices, _ in compute_crop_windows(pyramid, boxes, SETTINGS)
    ]
    assert levels == [((600, 1200), [1]), ((600, 600), [3]), ((600, 300), [0, 2])]


def test_warp_regions_accepts_empty_and_degenerate_boxes():
    assert warp_regions(create_noise(5, 5), as_boxes([]), SETTINGS).shape == (0, 227, 227, 3)
    degenerate_boxes = as_boxes(
        [[np.nan, 0, 3, 3], [0, 0, np.inf, 3], [-1e30, -1e30, 1e30, 1e30], [2, 2, 2, 2]]
    )
    assert np.isfinite(warp_regions(create_noise(5, 5), degenerate_boxes, SETTINGS)).all()


def test_warp_regions_rejects_invalid_arguments():
    with pytest.raises(RcnnError, match="warp.context"):
        warp_regions(create_noise(5, 5), as_boxes([0, 0, 5, 5]), WarpSettings(size=64, context=32))
    with pytest.raises(RcnnError, match="uint8 RGB"):
        warp_regions(np.zeros((5, 5), np.uint8), as_boxes([0, 0, 5, 5]), SETTINGS)


@on_any_gpu
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("shape", [(375, 500), (1, 1), (3, 700), (1300, 2100)])
def test_warp_regions_matches_grid_sample_at_every_level_and_edge(device, shape, mirrored):
    height, width = shape
    image = create_noise(height, width)
    corners = np.sort(np.random.default_rng(1).uniform(-0.2, 1.2, (12, 2, 2)), axis=1) * [width, height]
    edge_cases = [[0, 0, width, height], [0, 0, 1, 1], [width + 9, 0, width + 99, 9]]
    boxes = as_boxes([*corners.reshape(-1, 4), *edge_cases])
    crops = LazyCrops(ImagePyramid(image), boxes, WarpSettings(size=63, context=4), mirrored=mirrored)
    tensors = crops.to_device(torch.device(device))
    np.testing.assert_allclose(crops[:], torch.cat([tensors[:4], tensors[4:]]).movedim(1, 3).cpu(), atol=2e-3)
