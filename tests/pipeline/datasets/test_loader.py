"""Format detection, and the assignment of images to labels."""

import random
import shlex
import subprocess
import sys

import numpy as np
import pytest

from rcnn.datasets.files import read_text
from rcnn.datasets.formats import FORMATS
from rcnn.datasets.formats.base import ImageRecord, LabelFormat, ParsedLabels
from rcnn.datasets.types import LabeledObject

CAT = ("cat", 11, 21, 50, 60)
EXPECTED = ("cat", 10, 20, 50, 60)
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
CLASSES = ["cat", "traffic light", "a/b", "собака", "猫", "no"]


def write_voc(builder, ground_truth, rng):
    image_prefix, labels = rng.choice([("", ""), ("JPEGImages/", "Annotations/"), ("img/", "img/xml/")])
    for name, (_, boxes) in ground_truth.items():
        rows = [(label, x1 + 1, y1 + 1, x2, y2) for label, x1, y1, x2, y2 in boxes]
        builder.write_voc(labels + name.rpartition(".")[0] + ".xml", *rows)
    return image_prefix


def write_coco(builder, ground_truth, rng):
    ids = dict(zip(CLASSES, rng.sample(range(1, 91), len(CLASSES)), strict=True))
    rows = {
        name: [(ids[label], x1, y1, x2 - x1, y2 - y1) for label, x1, y1, x2, y2 in boxes]
        for name, (_, boxes) in ground_truth.items()
    }
    file = rng.choice(["result.json", "annotations/instances_default.json"])
    builder.write_coco(file, rows, {number: name for name, number in ids.items()}, size=(0, 0))
    return rng.choice(["", "images/", "images/default/"])


def write_yolo(builder, ground_truth, rng):
    image_prefix, labels = rng.choice([("", ""), ("images/", "labels/")])
    names = rng.sample(CLASSES, len(CLASSES))
    as_polygon = rng.random() < 0.5
    builder.write(*rng.choice([("classes.txt", "\n".join(names)), ("data.yaml", f"names: {names}")]))
    for name, ((width, height), boxes) in ground_truth.items():
        text = ""
        for label, *box in boxes:
            x1, y1, x2, y2 = np.divide(box, [width, height] * 2)
            values = (
                [x1, y1, x2, y1, x1, y2] if as_polygon else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            )
            text += " ".join(map(str, [names.index(label), *values])) + "\n"
        builder.write(labels + name.rpartition(".")[0] + ".txt", text)
    return image_prefix


def write_csv(builder, ground_truth, rng):
    separator, mark = rng.choice([",.", ";,", ";.", "\t,", "|."])
    rows = [rng.choice([str.upper, str.title, str.lower])(HEADER).strip().split(",")]
    for name, (_, boxes) in ground_truth.items():
        for label, x1, y1, x2, y2 in boxes:
            rows.append([name, label, *(str(value).replace(".", mark) for value in (x1 + 1, y1 + 1, x2, y2))])
        if not boxes:
            rows.append([name, *[""] * 5])
    order = rng.sample(range(6), 6)
    table = "\n".join(separator.join(row[index] for index in order) for row in rows)
    builder.write("boxes.csv", rng.choice(["", "Boxes, as of May\n\n"]) + table)
    return rng.choice(["", "images/"])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("write", [write_voc, write_coco, write_yolo, write_csv])
def test_load_dataset_round_trips_random_boxes(builder, write, seed):
    rng = random.Random(seed)
    ground_truth = {}
    for count, name in enumerate(["a b.jpg", "v1.2.PNG", "Größe.JPEG", "写真.bmp"]):
        size = rng.randint(20, 300), rng.randint(20, 300)
        boxes = []
        for _ in range(count):
            (x1, x2), (y1, y2) = (sorted(rng.sample(np.arange(0, side, 2.25).tolist(), 2)) for side in size)
            boxes.append((rng.choice(CLASSES), x1, y1, x2, y2))
        ground_truth[name] = size, boxes
    image_prefix = write(builder, ground_truth, rng)
    byte_order_mark = rng.choice([b"", b"\xef\xbb\xbf"])
    line_end = rng.choice([b"\n", b"\r\n"])
    for file in filter(lambda path: path.is_file(), builder.path.rglob("*")):
        file.write_bytes(byte_order_mark + file.read_bytes().replace(b"\n", line_end) + line_end)
    for name, (size, _) in ground_truth.items():
        builder.write_images(image_prefix + name, size=size)
    assert builder.load_boxes() == {image_prefix + name: boxes for name, (_, boxes) in ground_truth.items()}
    assert (builder.load().format, builder.load_problems()) == (write.__name__.removeprefix("write_"), [])


def test_load_dataset_keeps_backgrounds_and_reports_skipped_files(builder):
    builder.write_images("a.jpg", "negative.jpg", "new.jpg")
    builder.write("broken.jpg", "<html>")
    builder.write("phone.HEIC", "")
    builder.make_path("link.jpg").symlink_to("nowhere.jpg")
    for name in ("._a.jpg", "__MACOSX/a.xml", "Thumbs.db"):
        builder.write(name, "\0")
    for stem in ("a", "gone", "broken"):
        builder.write_voc(f"{stem}.xml", CAT)
    builder.write_voc("negative.xml")
    assert builder.load_boxes() == {"a.jpg": [EXPECTED], "negative.jpg": []}
    assert {file: kind for kind, file in builder.load_problems()} == {
        "new.jpg": "Image without labels, skipped",
        "gone.xml": "Labels whose image is missing, skipped",
        "broken.jpg": "Unreadable image, skipped",
        "phone.HEIC": "Image in an unsupported format, skipped (convert it to JPEG or PNG)",
        "link.jpg": "Broken link, skipped",
    }


def test_load_dataset_keeps_the_order_of_200_classes(builder):
    names = [f"kind {200 - number}" for number in range(200)]
    builder.write_images("a.jpg")
    builder.write("classes.txt", "\n".join(names))
    builder.write("a.txt", "199 0.3 0.5 0.4 0.5")
    assert builder.load().classes == tuple(names)
    assert builder.load_boxes() == {"a.jpg": [("kind 1", *EXPECTED[1:])]}


@pytest.mark.parametrize("videos", [2, 12])
def test_load_dataset_matches_same_named_images_by_directory(builder, videos):
    for video in range(videos):
        builder.write_images(f"images/video{video}/0.jpg")
        builder.write_voc(f"labels/video{video}/0.xml", (f"kind{video}", *CAT[1:]))
    assert builder.load_boxes() == {
        f"images/video{video}/0.jpg": [(f"kind{video}", *EXPECTED[1:])] for video in range(videos)
    }


def test_load_dataset_does_not_substitute_the_missing_image_of_a_label_file(builder):
    builder.write_images("cats/1.jpg", "cats/2.jpg", "dogs/1.jpg")
    for name in ("cats/1", "dogs/1", "dogs/2"):
        builder.write_voc(f"{name}.xml", CAT)
    assert list(builder.load_boxes()) == ["cats/1.jpg", "dogs/1.jpg"]
    assert ("Labels whose image is missing, skipped", "dogs/2.xml") in builder.load_problems()


@pytest.mark.parametrize("gone", ["two/2.jpg", "one/1.png"])
def test_load_dataset_does_not_substitute_the_missing_image_of_a_row(builder, gone):
    builder.write_images("one/1.jpg", "one/2.jpg", "two/1.jpg")
    builder.write(
        "boxes.csv", f"{HEADER}one/1.jpg,cat,11,21,50,60\ntwo/1.jpg,cat,11,21,50,60\n{gone},dog,1,1,9,9"
    )
    assert builder.load_boxes() == {"one/1.jpg": [EXPECTED], "two/1.jpg": [EXPECTED]}
    assert ("Labels whose image is missing, skipped", "boxes.csv", gone) in builder.load().problems


def test_load_dataset_rejects_labels_that_match_two_images(builder):
    builder.write_images("a.jpg", "a.png")
    builder.write_voc("a.xml", CAT)
    assert "could belong to" in builder.load_error()
    builder.write_voc("a.xml", CAT, head="<filename>a.png</filename>")
    assert builder.load_boxes() == {"a.png": [EXPECTED]}


def test_load_dataset_finds_images_beside_the_label_directory(builder):
    builder.write_images("monday/a.jpg")
    builder.write_voc("xml/a.xml", CAT)
    assert builder.load_boxes("xml") == {"monday/a.jpg": [EXPECTED]}
    assert builder.load_problems("xml") == [("Images from a neighboring directory", "monday")]


def test_load_dataset_follows_symlinks_without_cycles(builder):
    builder.write_images("../../disk/a.jpg")
    builder.make_path("images").symlink_to("../../disk")
    builder.make_path("labels/again").symlink_to("..")
    builder.write_voc("labels/a.xml", CAT)
    assert (builder.load_boxes(), builder.load_problems()) == ({"images/a.jpg": [EXPECTED]}, [])


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["Training", "Validation"], ["train", "val"]),
        (["TestImages", "trainset"], ["test", "train"]),
        (["cat", "train"], ["", ""]),
        (["contest", "testimony"], ["", ""]),
    ],
)
def test_load_dataset_infers_splits_from_directory_names(builder, names, splits):
    for name in names:
        builder.write_images(f"{name}/a.jpg")
        builder.write_voc(f"{name}/a.xml", CAT)
    assert list(builder.load_splits().values()) == splits


def test_load_dataset_lists_valid_choices_for_conflicting_formats(builder):
    builder.write_images("a.jpg")
    builder.write_voc("a.xml", CAT)
    builder.write("it's $5.csv", HEADER + "a.jpg,cat,11,21,50,60")
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}
    builder.write("it's $5.csv", HEADER + "a.jpg,dog,11,21,50,60")
    first, *choices = builder.load_error().splitlines()
    assert "in the boxes of a.jpg" in first
    assert [builder.load(shlex.split(line)[-1]).classes for line in choices] == [("cat",), ("dog",)]


def test_load_dataset_rejects_paths_without_a_dataset(builder):
    builder.write_images("a.jpg")
    assert "No labeled images" in builder.load_error()
    assert "is not a dataset" in builder.load_error("a.jpg")
    assert "There is no dataset at" in builder.load_error("typo")


def test_load_dataset_imports_no_heavy_library(builder):
    builder.write_images("a.jpg")
    builder.write_voc("a.xml", CAT)
    script = (
        "import sys; from rcnn.datasets.loader import load_dataset\n"
        "print(load_dataset(sys.argv[1]).classes, {'numpy', 'PIL', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, builder.path], text=True) == "('cat',) set()\n"
    )


def test_load_dataset_reads_a_format_added_to_the_table(builder, monkeypatch):
    def read_boxes(source):
        records = []
        for file in source.select_files((".box",)):
            name, label, *box = read_text(file).split()
            records.append(ImageRecord(file, (name,), [LabeledObject(label, tuple(map(float, box)))]))
        return ParsedLabels(records)

    monkeypatch.setitem(FORMATS, "box", LabelFormat(read_boxes, (".box",)))
    builder.write_images("a.jpg")
    builder.write("labels.box", "a.jpg cat 10 20 50 60")
    assert builder.load_boxes() == builder.load_boxes("labels.box") == {"a.jpg": [EXPECTED]}
    assert builder.load().format == "box"
