"""Exported predictions become ground truth only once their manifest is deleted."""

import shutil

import pytest

from rcnn.datasets.export import ImageResult, write_labels

EXPORT_FORMATS = ["voc", "yolo", "coco"]
MANIFEST = "rcnn-detections.jsonl"
EXPECTED = [("cat", 10, 20, 50, 60)]


def export_predictions(builder, format, image, directory, classes=("cat",)):
    builder.write_images(image)
    result = ImageResult(builder.make_path(image), 100, 80, [[10, 20, 50, 60]], ["cat"], [0.75])
    return write_labels(format, builder.path / directory, classes, [result])


@pytest.mark.parametrize("format", ["voc", "yolo"])
@pytest.mark.parametrize("directory", ["new", "link"])
def test_write_labels_writes_beside_an_image_inside_the_output_directory(builder, format, directory):
    builder.make_path("link").symlink_to(builder.make_path("new/day1").parent)
    written = export_predictions(builder, format, "new/day1/x.jpg", directory)
    assert {path.resolve().parent for path in written} == {builder.path / "new/day1"}


@pytest.mark.parametrize("format", EXPORT_FORMATS)
@pytest.mark.parametrize(
    ("labels", "manifest", "target"),
    [(".", ".", ""), ("labels", "labels", ""), ("labels", ".", ""), ("labels", ".", "labels")],
)
def test_prediction_filter_excludes_copied_predictions(
    builder, write_format, format, labels, manifest, target
):
    builder.write_images("images/real.jpg")
    write_format(format, "real.jpg", labels)
    for path in export_predictions(builder, format, "../new/day1/x.jpg", "../new"):
        shutil.copy(path, builder.path / labels)
    shutil.copy(builder.path / "../new/day1/x.jpg", builder.path / "images")
    shutil.copy(builder.path / "../new" / MANIFEST, builder.path / manifest)
    assert builder.load_boxes(target) == {"images/real.jpg": EXPECTED}
    (builder.path / manifest / MANIFEST).unlink()
    assert list(builder.load_boxes(target)) == ["images/real.jpg", "images/x.jpg"]


def test_prediction_filter_keeps_the_only_class_list(builder, write_format):
    builder.write_images("real.jpg")
    write_format("yolo", "real.jpg")
    export_predictions(builder, "yolo", "../new/x.jpg", "../new")
    shutil.copytree(builder.path / "../new", builder.path, dirs_exist_ok=True)
    assert builder.load_boxes() == {"real.jpg": EXPECTED}


def test_prediction_filter_does_not_renumber_ground_truth(builder):
    builder.write_images("images/real.jpg")
    builder.write("classes.txt", "cat")
    builder.write("labels/real.txt", "0 0.3 0.5 0.4 0.5")
    export_predictions(builder, "yolo", "images/x.jpg", "labels", classes=("dog", "cat"))
    assert builder.load_boxes() == {"images/real.jpg": EXPECTED}


@pytest.mark.parametrize("format", EXPORT_FORMATS)
@pytest.mark.parametrize("target", ["", "../config/data.yaml"])
def test_load_dataset_does_not_use_a_predicted_image_as_background(builder, format, target):
    builder.write(target or "data.yaml", f"train: {builder.path}/images\nnames: [cat]")
    builder.write_images("images/real.jpg", "images/background.jpg")
    builder.write("labels/real.txt", "0 0.3 0.5 0.4 0.5")
    export_predictions(builder, format, "images/x.jpg", "labels")
    assert [sample.path.name for sample in builder.load(target).samples] == ["background.jpg", "real.jpg"]


@pytest.mark.parametrize("export_format", EXPORT_FORMATS)
@pytest.mark.parametrize("dataset_format", ["voc", "coco", "yolo", "csv", "ultralytics"])
@pytest.mark.parametrize("splits", [["."], ["train", "val"]])
def test_load_dataset_extends_any_format_with_accepted_predictions(
    builder, write_format, dataset_format, export_format, splits
):
    for split in splits:
        builder.write_images(f"{split}/real.jpg")
        write_format(dataset_format.replace("ultralytics", "yolo"), "real.jpg", split)
    if dataset_format == "ultralytics":
        lines = [f"{split}: {split}" for split in splits if split != "."]
        builder.write("data.yaml", "\n".join([*lines, "names: [cat]"]))
    before = builder.load_splits()
    export_predictions(builder, export_format, "../new-images/x.jpg", "../new-images")
    shutil.move(builder.path.parent / "new-images", builder.path / splits[0])
    assert builder.load_splits() == before

    (builder.path / splits[0] / "new-images" / MANIFEST).unlink()
    added = {"new-images/x.jpg": ""} if splits == ["."] else {"train/new-images/x.jpg": "train"}
    assert builder.load_splits() == before | added
    assert all(boxes == EXPECTED for boxes in builder.load_boxes().values())
    assert not any("skipped" in kind or "background" in kind for kind, _ in builder.load_problems())


def test_load_dataset_does_not_use_an_image_with_unread_xml_as_background(builder, write_format):
    builder.write("data.yaml", "train: images\nnames: [cat]")
    builder.write_images("images/real.jpg", "images/x.jpg")
    write_format("yolo", "real.jpg", "labels")
    write_format("voc", "x.jpg", "images")
    assert builder.load_boxes() == {"images/real.jpg": EXPECTED, "images/x.jpg": EXPECTED}
    assert list(builder.load_boxes("data.yaml")) == ["images/real.jpg"]
    assert ("File not read as labels", "images/x.xml") in builder.load_problems("data.yaml")
