"""Paths on several Windows drives, simulated with `ntpath`."""

import ntpath
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from rcnn.datasets import paths


@pytest.fixture
def windows_paths(monkeypatch):
    monkeypatch.setattr(paths, "os", SimpleNamespace(path=ntpath))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["D:/data/images"], "C:/data/labels"),
        (["c:/data/images", "//host/share/x"], "C:/data"),
        (["C:"], "C:/"),
    ],
)
def test_find_common_directory_ignores_other_drives(windows_paths, directories, expected):
    assert paths.find_common_directory("C:/data/labels", directories) == expected


def test_get_output_names_are_relative_and_distinct_across_drives(windows_paths):
    images = list(map(PureWindowsPath, ["C:/a/x.jpg", "C:/a/b/x.jpg", "D:/x.jpg", "//host/share/c/x.jpg"]))
    assert paths.get_output_names(images) == ["c/x.jpg", "c/b/x.jpg", "d/x.jpg", "host-share/x.jpg"]
    assert paths.get_output_names(images[:2]) == ["x.jpg", "b/x.jpg"]


def test_load_dataset_names_an_image_on_another_drive_by_absolute_path(builder, monkeypatch):
    image = builder.path.parents[2] / "drive-d" / "b.jpg"
    monkeypatch.setattr(paths, "get_drive", lambda path: "d:" if "drive-d" in path else "c:")
    builder.write_images("a.jpg", image)
    builder.write("boxes.csv", f"filename,class,x1,y1,x2,y2\na.jpg,cat,1,1,9,9\n{image},cat,1,1,9,9")
    assert (builder.load().root, set(builder.load_boxes())) == (builder.path, {"a.jpg", str(image)})
