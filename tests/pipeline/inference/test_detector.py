"""The Python API for detection."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from experiments import FINETUNE_OPTIONS, SHARED_CONFIG, Project, compute_iou, rcnn
from PIL import Image

from rcnn import Detections, Detector, RcnnError, selective_search


@pytest.fixture(scope="module")
def detector(trained_project):
    return Detector.load(trained_project.model_path, device="cpu")


def test_default_threshold_gives_high_precision_and_recall_on_unseen_images(tmp_path):
    # From 16 images, a model cannot yet tell discs from squares, and its calibrated scores reflect that.
    project = Project.create(tmp_path, SHARED_CONFIG, image_counts={"train": 60, "val": 12})
    project.train()
    detector = Detector.load(project.model_path, device="cpu")
    true_positive_count = detection_count = object_count = 0
    for index in range(12):
        labels, boxes = project.read_ground_truth(f"val{index:03}")
        detections = detector(project.get_image_path(f"val{index:03}"))
        assert ((detections.scores > 0) & (detections.scores <= 1)).all()
        assert (np.diff(detections.scores) <= 0).all()
        is_match = (compute_iou(boxes, detections.boxes) > 0.5) & (labels[:, None] == detections.labels)
        true_positive_count += is_match.any(axis=1).sum()
        detection_count += len(detections)
        object_count += len(labels)
    assert true_positive_count >= 0.7 * object_count
    assert true_positive_count >= 0.7 * detection_count


@pytest.mark.parametrize(
    "options", [(), (*FINETUNE_OPTIONS, "finetune.frozen=3")], ids=["pool5", "fine-tuned"]
)
@pytest.mark.usefixtures("narrow_fc_layers")
def test_model_file_needs_no_cache_or_dataset_to_reproduce_the_evaluation(project, tmp_path, options):
    with h5py.File(project.train(*options)["artifact"]) as file:
        expected = {name: dataset[()] for name, dataset in file["detections"].items()}
    labels, boxes = project.read_ground_truth("val002")
    model_path = shutil.move(project.model_path, tmp_path)
    image_path = shutil.copy(project.get_image_path("val002"), tmp_path)
    shutil.rmtree(project.directory)
    detections = Detector.load(model_path, device="cpu")(image_path, threshold=0)
    np.testing.assert_array_equal(detections.boxes, expected["boxes"][expected["photos"] == 2])
    np.testing.assert_array_equal(detections.scores, expected["scores"][expected["photos"] == 2])
    assert ((compute_iou(boxes, detections.boxes) > 0.5) & (labels[:, None] == detections.labels)).any()


def test_detector_gives_the_same_result_for_a_path_an_array_and_given_proposals(trained_project, detector):
    image_path = trained_project.get_image_path("val000")
    pixels = np.array(Image.open(image_path))
    proposals = selective_search(pixels, limit=60)
    assert (proposals.shape, proposals.dtype) == ((60, 4), np.float32)
    expected = detector(str(image_path))
    for detections in detector(pixels), detector(pixels, proposals=proposals.tolist()):
        np.testing.assert_array_equal(detections.boxes, expected.boxes)
        assert list(detections.labels) == list(expected.labels)
    assert detector(pixels, proposals=[]).boxes.shape == (0, 4)


@pytest.mark.parametrize("proposals", [[1, 2, 3], [[9, 9, 3, 20]], [[0, 0, np.nan, 5]], "boxes"])
def test_detector_rejects_invalid_proposals(trained_project, detector, proposals):
    with pytest.raises(RcnnError, match="x1 < x2"):
        detector(trained_project.get_image_path("val000"), proposals=proposals)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (3000, 2), (2, 3000), (64, 48)])
def test_detector_keeps_boxes_inside_tiny_thin_and_uniform_images(detector, width, height):
    boxes = detector(np.full((height, width, 3), 90, np.uint8), threshold=0).boxes
    assert len(boxes)
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= (width, height)).all()


def test_detector_gives_the_same_detections_and_drawing_for_every_image_type(trained_project, detector):
    path = trained_project.get_image_path("val000")
    rcnn("detect", path, "--model", trained_project.model_path, "--device", "cpu", "-o", "expected.png")
    expected = detector(path)
    assert isinstance(expected, Detections) and len(expected)
    with path.open("rb") as file, Image.open(path) as pil_image:
        for image in np.array(Image.open(path)), pil_image, path.read_bytes(), file:
            assert detector(image) == expected
            np.testing.assert_array_equal(expected.draw(image), Image.open("expected.png"))


def test_selection_keeps_the_colors_of_the_classes(trained_project, detector):
    path = trained_project.get_image_path("val000")
    detections = detector(path, threshold=0)
    colors = set()
    for label in detector.classes:
        selected = replace(detections[detections.labels == label][:1], boxes=[[10, 30, 50, 70]])
        colors.add(selected.draw(path).getpixel((30, 70)))
    assert len(colors) == 3


def test_detector_accepts_numpy_scalars_and_rejects_other_types(trained_project, detector):
    path = trained_project.get_image_path("val000")
    other = Detector.load(trained_project.model_path, "cpu", jobs=np.int64(1))
    assert type(other.jobs) is int
    assert other(path, threshold=np.float32(0.5)) == detector(path, threshold=0.5)
    with pytest.raises(RcnnError, match="threshold must be a number, got '0.5'"):
        detector(path, threshold="0.5")
    with pytest.raises(RcnnError, match="jobs must be an integer"):
        Detector.load(trained_project.model_path, "cpu", jobs=1.5)


def test_detector_repr_names_the_model(detector):
    assert repr(detector) == (
        "<Detector preset='classic' backbone='alexnet' classes=['disc', 'square', 'triangle']>"
    )


def test_plugin_error_names_the_image(trained_project, detection_plugin_path):
    Image.new("RGB", (32, 32)).save("black.png")
    cause = ": The proposals plugin 'columns' raised ValueError"
    detector = Detector.load(trained_project.model_path, "cpu", settings={"proposals.method": "columns"})
    with pytest.raises(RcnnError, match=f"^black.png{cause}"):
        detector("black.png")
    with pytest.raises(RcnnError, match=rf"^images\[0\]{cause}"):
        next(detector.detect_stream([np.zeros((32, 32), np.uint8)]))
    options = "--model", trained_project.model_path, "--set", "proposals.method=columns"
    assert f"black.png{cause}" in rcnn("explain", "black.png", *options, ok=False).stderr
    result = rcnn("detect", "black.png", trained_project.get_image_path("val000"), *options, ok=False)
    assert f"black.png{cause}" in result.stderr
    assert "val000" in result.stdout
