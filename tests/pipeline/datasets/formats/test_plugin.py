"""Dataset format plugins: their results, their errors, and the choice between formats."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from experiments import REPOSITORY

from rcnn.config.plugins import load_installed_plugins, register_dataset_format
from rcnn.config.schema import create_settings, parse_settings
from rcnn.datasets.formats import FORMATS
from rcnn.stages.common.components import DATASET_FORMATS
from rcnn.stages.common.errors import PluginError, RcnnError

BOX = [10, 20, 50, 60]
CAT = {"image": "a.jpg", "boxes": [BOX], "labels": ["cat"]}
DOG = CAT | {"labels": ["dog"]}


def register_items(*items, name="mine"):
    register_dataset_format(name)(lambda path: list(items))


def test_registry_lists_the_builtin_formats():
    assert list(DATASET_FORMATS) == ["auto", *FORMATS]


def test_plugin_accepts_lists_arrays_and_paths(builder):
    builder.write_images("images/a.jpg", "images/b.png", "images/c.jpg", "images/d.jpg")
    register_items(
        {"image": "images/a.jpg", "boxes": [("1", 2, 30.5, 40)], "labels": ("cat",), "split": "Training"},
        {"image": "images\\a.jpg", "boxes": [np.array(BOX)], "labels": [np.int64(7)], "split": "Training"},
        {
            "image": builder.path / "images/b.png",
            "boxes": np.array([BOX, [0, 0, 9, 9]], np.float32),
            "labels": np.array(["dog", "cat"]),
            "difficult": np.array([False, True]),
            "split": "val",
        },
        {"image": Path("images/c.jpg"), "boxes": np.empty((0, 4)), "labels": [], "split": "val"},
        {"image": "d", "boxes": [], "labels": [], "split": "extra", "difficult": None},
    )
    assert builder.load_boxes() == {
        "images/a.jpg": [("cat", 1, 2, 30.5, 40), ("7", *BOX)],
        "images/b.png": [("dog", *BOX), ("cat", 0, 0, 9, 9)],
        "images/c.jpg": [],
        "images/d.jpg": [],
    }
    assert list(builder.load_splits().values()) == ["train", "val", "val", "extra"]
    dataset = builder.load()
    assert (dataset.format, dataset.classes, dataset.problems) == ("mine", ("7", "cat", "dog"), ())
    assert [item.difficult for item in dataset.samples[1].objects] == [False, True]


def test_plugin_labels_are_repaired_and_reported(builder):
    builder.write_images("a.jpg", "unlabeled.jpg")
    register_items(CAT | {"boxes": [[120, 60, 10, 20]], "splt": "val"}, CAT | {"image": "gone.jpg"})
    assert builder.load_boxes() == {"a.jpg": [("cat", 10, 20, 100, 60)]}
    assert set(builder.load().problems) == {
        ("Unknown key, ignored", "<plugin mine>", "splt"),
        ("Labels whose image is missing, skipped", "<plugin mine>", "gone.jpg"),
        ("Image without labels, skipped", "unlabeled.jpg", ""),
        ("Box with swapped corners, reordered", "<plugin mine>", "a.jpg: cat"),
        ("Box partly outside its image, clipped", "<plugin mine>", "a.jpg: cat, by 20 px"),
    }
    assert [sample.name for sample in builder.load(require_images=False).samples] == ["a.jpg", "gone.jpg"]


def test_normalized_boxes_are_scaled(builder):
    builder.write_images("a.jpg")
    register_items(CAT | {"boxes": [[0.1, 0.25, 0.5, 0.75]]})
    assert builder.load_boxes() == {"a.jpg": [("cat", *BOX)]}


def test_existing_path_outranks_an_image_of_the_same_name(builder):
    builder.write_images("set/x/a.jpg", "set/y/a.jpg", "other/a.jpg", "set/cam1/7.jpg", "set/cam2/8.jpg")
    images = "../other/a.jpg", "cam2/7.jpg", "cam2/8.jpg"
    register_items(*(CAT | {"image": image} for image in images))
    assert list(builder.load_boxes("set")) == ["other/a.jpg", "set/cam2/8.jpg"]


def test_splits_come_from_lists_or_directories(builder):
    builder.write_images("train/a.jpg", "val/b.jpg")
    register_items(CAT | {"image": "train/a.jpg"}, CAT | {"image": "val/b.jpg"})
    assert builder.load_splits() == {"train/a.jpg": "train", "val/b.jpg": "val"}
    builder.write("test.txt", "a")
    builder.write("train.txt", "b")
    assert builder.load_splits() == {"train/a.jpg": "test", "val/b.jpg": "train"}


def test_plugin_reads_a_label_file_of_any_suffix(builder):
    builder.write_images("a.jpg")
    builder.write("labels.odd", "cat")
    assert "rcnn.register_dataset_format" in builder.load_error("labels.odd")
    register_dataset_format("mine")(lambda path: [CAT | {"labels": [path.read_text()]}])
    assert builder.load_boxes("labels.odd") == {"a.jpg": [("cat", *BOX)]}
    assert "There is no dataset at" in builder.load_error("typo.odd")


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (CAT | {"boxes": BOX}, r"shape \(n, 4\).* holds 10"),
        (CAT | {"boxes": np.ones((1, 5))}, r"shape \(n, 4\)"),
        (CAT | {"boxes": ["1234"]}, r"shape \(n, 4\)"),
        (CAT | {"boxes": None}, "`boxes` must be a list"),
        (CAT | {"boxes": [[1, 2, 3, np.nan]]}, "nan is not a number"),
        (CAT | {"boxes": [BOX] * 3, "labels": "cat"}, "`labels` must be a list"),
        (CAT | {"labels": ["cat", "dog"]}, "length 1, but `labels` has length 2"),
        (CAT | {"labels": [np.nan]}, "must be class names"),
        (CAT | {"labels": [" "]}, "has no name"),
        (CAT | {"difficult": []}, "`difficult` has length 0"),
        (CAT | {"split": 1}, "`split` must be a name"),
        ({"image": "a.jpg", "boxes": []}, "no key 'labels'"),
    ],
)
def test_invalid_dict_names_the_plugin_and_the_image(builder, item, expected):
    register_items(item)
    with pytest.raises(PluginError, match=f"plugin 'mine' returned an invalid dict for a.jpg: .*{expected}"):
        builder.load()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (CAT, "must yield or return one dict per image"),
        (7, "must yield or return one dict per image"),
        ([("a.jpg", BOX)], "must yield dicts with a path as `image`"),
        ([CAT, {"file": "b.jpg"}], "must yield dicts .*b.jpg.* last image that it returned is a.jpg"),
        (None, "returned no images"),
    ],
)
def test_invalid_result_names_the_plugin(builder, result, expected):
    register_dataset_format("mine")(lambda path: result)
    with pytest.raises(PluginError, match=f"plugin 'mine' {expected}"):
        builder.load(format="mine")


def test_missing_images_name_the_plugin(builder):
    register_items(CAT)
    assert "image is missing, skipped: <plugin mine> (a.jpg)" in builder.load_error()


def test_exception_in_a_generator_names_the_line_and_the_last_image(builder):
    @register_dataset_format("mine")
    def read_labels(path):
        yield CAT
        raise KeyError("x1")

    line_number = read_labels.__code__.co_firstlineno + 3
    expected = rf"'mine' raised KeyError in .*test_plugin.py, line {line_number}: 'x1'.* is a.jpg"
    with pytest.raises(PluginError, match=expected) as error_info:
        builder.load()
    assert isinstance(error_info.value.__cause__, KeyError)


def test_auto_prefers_the_one_plugin_that_returns_boxes(builder, write_format):
    builder.write_images("a.jpg")
    register_items(name="empty")
    register_items(CAT | {"boxes": [], "labels": []}, name="background")
    assert "plugins (empty, background) returned no boxes" in builder.load_error()
    write_format("voc", "a.jpg")
    assert builder.load().format == "voc"
    register_items(DOG)
    assert builder.load().classes == ("dog",)
    assert builder.load(format="voc").classes == ("cat",)
    register_items(CAT, name="other")
    assert "Set data.format to one of: mine, other." in builder.load_error()
    assert builder.load(format="MINE").classes == ("dog",)


def test_exception_during_detection_says_how_to_avoid_the_plugin(builder, write_format):
    builder.write_images("a.jpg")
    write_format("voc", "a.jpg")
    register_dataset_format("mine")(lambda path: (path / "boxes.list").read_text())
    assert re.search(r"'mine' raised FileNotFoundError.*\n.*set data.format to .*voc", builder.load_error())
    assert builder.load(format="voc").format == "voc"


def test_builtin_name_selects_one_of_conflicting_formats(builder, write_format):
    builder.write_images("a.jpg")
    write_format("coco", "a.jpg")
    builder.write_voc("a.xml", ("dog", 1, 1, 9, 9))
    assert [builder.load(format=name).classes for name in ("coco", "voc")] == [("cat",), ("dog",)]
    with pytest.raises(RcnnError, match=r"(?s)No labeled images.*data.format is csv"):
        builder.load(format="csv")
    with pytest.raises(RcnnError, match=r"must be one of: auto, voc, coco, yolo, csv.*--plugin"):
        builder.load(format="mine")


@pytest.mark.parametrize("format", ["auto", "mine"])
def test_keyword_parameters_are_settings(builder, format):
    builder.write_images("a.jpg")
    register_dataset_format("mine")(lambda path, Label="cat": [CAT | {"labels": [Label]}])
    register_dataset_format("other")(lambda path, label="": [DOG] if label else None)
    settings = create_settings(parse_settings({"data.format": format, "data.mine.label": "bird"}))
    assert builder.load(format=settings.with_overrides({"svm.c": 1.0}).data.format).classes == ("bird",)
    assert builder.load(format=format).classes == ("cat",)


def test_documented_plugin_is_detected_through_an_entry_point(builder, tmp_path, monkeypatch):
    manual = (REPOSITORY / "docs" / "datasets.md").read_text("utf-8")
    (tmp_path / "installed_format.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    metadata_directory = tmp_path / "installed_format-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "entry_points.txt").write_text("[rcnn.plugins]\nmine = installed_format")
    monkeypatch.syspath_prepend(tmp_path)
    builder.write_images("images/a.jpg")
    builder.write("boxes.list", "images/a.jpg;cat;10;20;50;60")
    load_installed_plugins.cache_clear()
    assert builder.load_boxes() == {"images/a.jpg": [("cat", *BOX)]}
    del sys.modules["installed_format"]
