"""`rcnn detect`."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from experiments import compute_iou, rcnn
from PIL import ExifTags, Image

from rcnn import Detector


@pytest.fixture
def run_detect(trained_project):
    def run_detect(*arguments, model_path=trained_project.model_path, ok=True):
        return rcnn("detect", "--model", model_path, "--device", "cpu", *arguments, ok=ok)

    return run_detect


@pytest.fixture
def image_path(trained_project):
    return trained_project.get_image_path("val000")


@pytest.fixture(scope="module")
def expected_detections(trained_project):
    """The Python API's detections in `image_path`."""
    detections = Detector.load(trained_project.model_path, device="cpu")(
        trained_project.get_image_path("val000")
    )
    assert len(detections)
    return detections


def write_crowded_image(project, path, *, label, grid_size):
    """Tile an image with one training object, and return the `(grid_size ** 2, 4)` boxes of its copies."""
    names = [annotation_path.stem for annotation_path in project.list_annotation_paths("train*")]
    name = next(name for name in names if label in project.read_ground_truth(name)[0])
    labels, boxes = project.read_ground_truth(name)
    box = boxes[labels == label][0].tolist()
    side = 40
    pitch = 56
    tile = Image.open(project.get_image_path(name)).crop(box).resize((side, side))
    image = Image.new("RGB", (grid_size * pitch,) * 2, tile.getpixel((0, 0)))
    corners = list(itertools.product(range((pitch - side) // 2, image.width, pitch), repeat=2))
    for corner in corners:
        image.paste(tile, corner)
    image.save(path)
    return np.hstack([corners, np.add(corners, side)])


def test_detect_limit_caps_a_crowded_image_only_if_it_is_set(project, run_detect):
    object_boxes = write_crowded_image(project, "crowded.png", label="triangle", grid_size=11)
    options = "crowded.png", "--json", "--set", "proposals.limit=1000", "proposals.size=700"

    def detect_triangles(*extra_options):
        record = json.loads(run_detect(*options, *extra_options, model_path=project.model_path).stdout)
        boxes = [detection["box"] for detection in record["detections"] if detection["label"] == "triangle"]
        return np.array(boxes), " ".join(record.get("warnings", []))

    boxes, warnings = detect_triangles()
    assert np.count_nonzero(compute_iou(object_boxes, boxes).max(axis=1) > 0.5) > 100
    assert not warnings

    boxes, warnings = detect_triangles("detect.limit=30")
    assert len(boxes) == 30
    assert "reached detect.limit=30" in warnings

    project.train("--set", "detect.limit=100")
    boxes, warnings = detect_triangles()
    assert len(boxes) == 100
    assert "reached detect.limit=100" in warnings


def test_detect_accepts_only_settings_that_training_does_not_fix(run_detect, image_path):
    result = run_detect(image_path, "--json", "--threshold", 0, "--set", "detect.limit=1")
    assert len(json.loads(result.stdout)["detections"]) == 3
    assert "warp.size cannot change" in run_detect("a.jpg", "--set", "warp.size=227", ok=False).stderr


def test_large_rotated_image_gets_boxes_in_upright_pixels(trained_project, run_detect, image_path):
    scale = 38
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.open(image_path)
    image = image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)
    assert image.width * image.height > 50e6
    image.transpose(Image.Transpose.ROTATE_90).save("large.JPG", exif=exif)
    record = json.loads(run_detect("large.JPG", "--json", "--set", "proposals.size=224").stdout)
    assert (record["width"], record["height"]) == image.size
    best = record["detections"][0]
    labels, boxes = trained_project.read_ground_truth("val000")
    ious = compute_iou(boxes * scale, [best["box"]])[:, 0]
    assert ious.max() > 0.8
    assert labels[ious.argmax()] == best["label"]


def test_unreadable_image_does_not_stop_the_others(trained_project, run_detect, image_path):
    Path("images/more").mkdir(parents=True)
    shutil.copy(image_path, "images/à.JPG")
    Path("images/broken.jpg").write_bytes(image_path.read_bytes()[:900])
    shutil.copy(trained_project.get_image_path("val001"), "images/more/à.JPG")
    result = run_detect("images", "missing.jpg", "--json", "-o", "drawn", ok=False)
    paths = [json.loads(line)["image"] for line in result.stdout.splitlines()]
    assert paths == [str(Path("images/more/à.JPG")), str(Path("images/à.JPG"))]
    assert "broken.jpg" in result.stderr
    assert "missing.jpg" in result.stderr
    assert len(list(Path("drawn").rglob("*.JPG"))) == 2


def test_table_and_output_image_show_the_detections(run_detect, image_path, expected_detections):
    lines = run_detect(image_path, "-o", "out.png").stdout.splitlines()
    assert [line.split()[-1] for line in lines[2:]] == list(expected_detections.labels)
    is_changed = (np.array(Image.open("out.png")) != np.array(Image.open(image_path))).any(axis=2)
    for x1, _, x2, y2 in np.rint(expected_detections.boxes).astype(int):
        assert is_changed[min(y2, len(is_changed) - 1), x1:x2].all()
    assert is_changed.mean() < 0.3
    assert "--threshold shows more" in run_detect(image_path, "--threshold", 1).stdout


def test_output_image_replaces_only_an_earlier_output(trained_project, run_detect, image_path):
    other_image_path = trained_project.get_image_path("val001")
    shutil.copy(image_path, "a.jpg")
    shutil.copy(other_image_path, "other.jpg")
    Path("link.jpg").symlink_to("a.jpg")
    for output in ("a.jpg", ".", "link.jpg", "other.jpg"):
        assert "Give another -o" in run_detect("a.jpg", "-o", output, ok=False).stderr
    assert Path("a.jpg").read_bytes() == image_path.read_bytes()
    assert Path("other.jpg").read_bytes() == other_image_path.read_bytes()
    for output in ("out.jpg", "out.png", "out.webp") * 2:
        run_detect("a.jpg", "-o", output)
    assert "input image" in run_detect("out.jpg", "-o", "out.jpg", ok=False).stderr
    assert len(run_detect(".", "--json").stdout.splitlines()) == 3


def test_outputs_keep_the_layout_below_the_input_directory(run_detect, image_path):
    Path("new/day1").mkdir(parents=True)
    shutil.copy(image_path, "new/day1/x.jpg")
    run_detect("new", "--save-labels", "yolo", "new", "-o", "new/drawn")
    run_detect("new", "--save-labels", "voc", "labels")
    for name in ("new/day1/x.txt", "new/drawn/day1/x.jpg", "labels/day1/x.xml"):
        assert Path(name).is_file()
    [image] = json.loads(rcnn("data", "new", "--json").stdout)["images"]
    assert image["file"] == "day1/x.jpg"


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_saved_labels_load_as_the_same_boxes_and_replace_nothing(
    run_detect, image_path, expected_detections, format
):
    Path("images").mkdir()
    shutil.copy(image_path, "images")
    arguments = "images", "--save-labels", format, "images"
    run_detect(*arguments)
    [image] = json.loads(rcnn("data", "images", "--json").stdout)["images"]
    assert [annotation["label"] for annotation in image["objects"]] == list(expected_detections.labels)
    boxes = [annotation["box"] for annotation in image["objects"]]
    np.testing.assert_allclose(boxes, expected_detections.boxes, atol=0.02)
    assert "never replaced" in run_detect(*arguments, ok=False).stderr
