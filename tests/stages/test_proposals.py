"""The proposal methods: invariants on any image, and recall on real images."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from scipy.io import loadmat
from shared_data import DATA, needs_shared

from rcnn.stages.common.components import PROPOSAL_METHODS
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import ProposalSettings
from rcnn.stages.metrics.proposal_recall import compute_best_overlaps, compute_recall

DEFAULT_SETTINGS = ProposalSettings()


def generate_proposals(image, settings=DEFAULT_SETTINGS, *, jobs=1):
    return PROPOSAL_METHODS.get(settings.method)(image, settings=settings, jobs=jobs)


@pytest.fixture(params=["selective_search", "opencv"])
def settings(request):
    return ProposalSettings(method=request.param)


def generate_image(seed, height=80, width=100):
    """Return overlapping rectangles with additive noise."""
    rng = np.random.default_rng(seed)
    image = np.full((height, width, 3), 100, np.uint8)
    for x, y in rng.integers(0, [width, height], (25, 2)):
        image[y : y + rng.integers(8, 40), x : x + rng.integers(8, 40)] = rng.integers(0, 240, 3)
    return image + rng.integers(0, 10, image.shape, np.uint8)


def read_rgb(path):
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


def assert_well_formed(boxes, image, settings):
    height, width = image.shape[:2]
    assert boxes.dtype == np.float32
    assert boxes[0].tolist() == [0, 0, width, height]
    assert len(np.unique(boxes, axis=0)) == len(boxes) <= settings.limit
    assert (boxes >= 0).all() and (boxes[:, 2:] <= [width, height]).all()
    assert (boxes[:, 2:] - boxes[:, :2] >= np.minimum(settings.min_side, [width, height])).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 1), (1, 300), (7, 9), (19, 90), (90, 70)])
def test_proposals_of_noise_are_well_formed(shape, settings):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert_well_formed(generate_proposals(image, settings), image, settings)


def test_selective_search_stops_at_limit():
    image = np.random.default_rng(0).integers(0, 256, (500, 500, 3), np.uint8)
    boxes = generate_proposals(image)
    assert_well_formed(boxes, image, ProposalSettings())
    assert len(boxes) == 2000


@pytest.mark.parametrize("level", [0, 90, 255])
def test_proposals_of_constant_image_are_one_box(level, settings):
    assert generate_proposals(np.full((40, 60, 3), level, np.uint8), settings).tolist() == [[0, 0, 60, 40]]


@pytest.mark.parametrize("is_vertical", [False, True])
def test_proposals_cover_objects_in_thin_images(is_vertical, settings):
    image = np.full((3, 5000, 3), 30, np.uint8)
    band = np.float32([[1500, 0, 3500, 3]])
    image[:, 1500:3500] = [250, 40, 40]
    if is_vertical:
        image = image.transpose(1, 0, 2)
        band = band[:, [1, 0, 3, 2]]
    boxes = generate_proposals(image, settings)
    assert_well_formed(boxes, image, settings)
    assert compute_best_overlaps(boxes, band)[0] > 0.95


def test_proposals_cover_uniform_objects(settings):
    image = np.full((90, 120, 3), 200, np.uint8)
    objects = np.array([[5, 10, 45, 80], [60, 8, 110, 38], [70, 50, 100, 85]])
    for (x1, y1, x2, y2), color in zip(objects, [(200, 0, 0), (0, 150, 0), (0, 0, 120)], strict=True):
        image[y1:y2, x1:x2] = color
    assert compute_best_overlaps(generate_proposals(image, settings), objects).min() > 0.8


def test_proposals_of_downscaled_image_are_in_original_pixels(settings):
    image = generate_image(0)
    settings = replace(settings, size=100)
    large = image.repeat(3, axis=0).repeat(3, axis=1)
    np.testing.assert_array_equal(
        generate_proposals(large, settings), 3 * generate_proposals(image, settings)
    )


def test_selective_search_does_not_upscale():
    np.testing.assert_array_equal(
        generate_proposals(generate_image(0)),
        generate_proposals(generate_image(0), ProposalSettings(size=100)),
    )


@pytest.mark.parametrize("limit", [1, 17])
def test_proposals_with_smaller_limit_are_a_prefix(limit, settings):
    boxes = generate_proposals(generate_image(1), settings)
    assert len(boxes) > limit
    np.testing.assert_array_equal(
        generate_proposals(generate_image(1), replace(settings, limit=limit)), boxes[:limit]
    )


def test_proposals_seed_changes_only_the_order(settings):
    first, second = (
        generate_proposals(generate_image(2), replace(settings, seed=seed)).tolist() for seed in (0, 1)
    )
    assert first != second
    assert sorted(first) == sorted(second)


def test_proposals_are_independent_of_threads_and_image_order(settings):
    images = [generate_image(seed) for seed in range(4)]
    sequential = [generate_proposals(image, settings).tolist() for image in images]
    with ThreadPoolExecutor(3) as pool:
        parallel = list(
            pool.map(lambda image: generate_proposals(image, settings, jobs=3).tolist(), images[::-1])
        )
    assert parallel[::-1] == sequential


@pytest.mark.parametrize("size", [500, 60])
def test_proposals_are_independent_of_memory_layout(size, settings):
    image = generate_image(3)
    settings = replace(settings, size=size)
    expected = generate_proposals(image, settings)
    views = [image.view(), np.asfortranarray(image), image[::-1, :, ::-1].copy()[::-1, :, ::-1]]
    for view in views:
        view.flags.writeable = False
        np.testing.assert_array_equal(generate_proposals(view, settings), expected)


def test_opencv_proposals_match_opencv_on_bgr_image():
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(generate_image(4)[..., ::-1].copy())
    search.switchToSelectiveSearchFast()
    expected = {(x, y, x + width, y + height) for x, y, width, height in search.process().tolist()}
    boxes = generate_proposals(generate_image(4), ProposalSettings(method="opencv", min_side=1))
    assert set(map(tuple, boxes.tolist())) == expected


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9, 3)), *(np.zeros(shape, np.uint8) for shape in [(9, 9), (9, 9, 4), (0, 9, 3)])]
)
def test_proposals_reject_non_rgb_arrays(image):
    with pytest.raises(RcnnError, match="uint8 RGB"):
        generate_proposals(image)


def test_selective_search_rejects_empty_scales():
    with pytest.raises(RcnnError, match="proposals.scales"):
        generate_proposals(generate_image(0), ProposalSettings(scales=()))


@needs_shared
@pytest.mark.parametrize("name", ["000004", "001551"])
def test_selective_search_covers_original_matlab_boxes(name):
    original = loadmat(DATA / "matlab-proposals" / f"{name}_boxes.mat")["boxes"] + np.float32([0, 0, 1, 1])
    original = original[(original[:, 2:] - original[:, :2] >= 20).all(axis=1)]
    boxes = generate_proposals(
        read_rgb(DATA / "matlab-proposals" / f"{name}.jpg"), ProposalSettings(limit=10_000)
    )
    overlaps = compute_best_overlaps(boxes, original)
    assert compute_recall(overlaps) > 0.96
    assert overlaps.mean() > 0.8
    # Identical boxes indicate identical segments, since they do not occur by chance.
    assert compute_recall(overlaps, iou_threshold=1) > 0.05


@needs_shared
def test_selective_search_recalls_voc_objects():
    voc = DATA / "voc2007"
    overlaps = {300: [], 2000: []}
    for name in (voc / "ImageSets" / "Main" / "minitrain.txt").read_text().split()[::25]:
        boxes = generate_proposals(read_rgb(voc / "JPEGImages" / f"{name}.jpg"))
        objects = ElementTree.parse(voc / "Annotations" / f"{name}.xml").findall(
            "object[difficult='0']/bndbox"
        )
        ground_truth = [
            [float(box.findtext(side)) for side in ("xmin", "ymin", "xmax", "ymax")] for box in objects
        ]
        for limit, limit_overlaps in overlaps.items():
            limit_overlaps.extend(
                compute_best_overlaps(boxes[:limit], np.float32(ground_truth) - [1, 1, 0, 0])
            )
    assert compute_recall(np.array(overlaps[300])) > 0.7
    assert compute_recall(np.array(overlaps[2000])) > 0.88
    assert np.mean(overlaps[2000]) > 0.7


def test_opencv_proposals_without_ximgproc_name_the_package(monkeypatch):
    monkeypatch.delattr(cv2, "ximgproc")
    with pytest.raises(RcnnError, match="pip install opencv-contrib-python-headless"):
        generate_proposals(np.zeros((32, 32, 3), np.uint8), ProposalSettings(method="opencv"))
