"""Every change to a dataset's files invalidates its cache."""

import os
import re

import pytest
from experiments import REPOSITORY

from rcnn.config.plugins import register_dataset_format
from rcnn.datasets.images.header import read_header
from rcnn.store.dataset_cache import load_dataset_cached

pytest_plugins = ["dataset_fixtures"]

CAT, DOG = ("cat", 11, 21, 50, 60), ("dog", 11, 21, 50, 60)


@pytest.fixture
def is_cache_hit(builder, tmp_path, monkeypatch):
    """Return a function that loads through the cache, compares with an uncached load, and reports a hit."""
    monkeypatch.setattr("rcnn.files.SETTLED_SECONDS", -1)

    def is_cache_hit(name="", code="original"):
        opened = []
        dataset = load_dataset_cached(
            builder.path / name,
            read_header=lambda path: opened.append(path) or read_header(path),
            cache_path=tmp_path / "cache",
            code_fingerprint=code,
        )
        assert dataset == builder.load(name)
        return not opened

    return is_cache_hit


def rewrite_label_keeping_mtime(builder):
    path = builder.path / "labels" / "a.xml"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        builder.write_voc("labels/a.xml", DOG)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "a label of the same size and date": rewrite_label_keeping_mtime,
    "a new label": lambda builder: builder.write_voc("labels/c.xml", DOG),
    "a deleted label": lambda builder: (builder.path / "labels" / "a.xml").unlink(),
    "a new directory": lambda builder: builder.write_voc("labels/more/c.xml", DOG),
    "a resized image": lambda builder: builder.write_images("images/a.jpg", size=(300, 200)),
    "a deleted image": lambda builder: (builder.path / "images" / "a.jpg").unlink(),
    "a new split": lambda builder: builder.write("labels/train.txt", "a"),
    "an image that a label names by its path": lambda builder: builder.write_images("../../../far/away.jpg"),
}


@pytest.mark.parametrize("target", ["", "labels"])
@pytest.mark.parametrize("change", CHANGES)
def test_load_dataset_cached_hits_until_a_file_changes(builder, is_cache_hit, target, change):
    builder.write_images("images/a.jpg", "images/b.jpg", "images/c.jpg", "images/e.jpg")
    for name in "abe":
        builder.write_voc(f"labels/{name}.xml", CAT)
    builder.write_voc("labels/d.xml", CAT, head=f"<path>{builder.path.parents[2]}/far/away.jpg</path>")
    assert [is_cache_hit(target), is_cache_hit(target)] == [False, True]
    CHANGES[change](builder)
    assert [is_cache_hit(target), is_cache_hit(target)] == [False, True]


def test_load_dataset_cached_tracks_a_yolo_split_outside_the_directory(builder, is_cache_hit):
    builder.write("data.yaml", "names: [cat]\ntrain: images\nval: ../elsewhere/held")
    builder.write_images("images/a.jpg")
    builder.write("labels/a.txt", "0 0.5 0.5 0.2 0.2")
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    builder.write_images("../elsewhere/held/b.jpg")
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    builder.write("../elsewhere/held/b.txt", "0 0.5 0.5 0.4 0.4")
    assert [is_cache_hit(), is_cache_hit()] == [False, True]


def test_load_dataset_cached_misses_for_other_code_corruption_and_recent_files(
    builder, is_cache_hit, tmp_path, monkeypatch
):
    builder.write_images("a.jpg")
    builder.write_coco("labels.json", {"a.jpg": [(1, 5, 5, 20, 20)]})
    assert [is_cache_hit(), is_cache_hit(), is_cache_hit(code="edited")] == [False, True, False]
    cache_path = tmp_path / "cache"
    cache_path.write_bytes(cache_path.read_bytes().replace(b"cat", b"dog"))
    assert not is_cache_hit(code="edited")
    monkeypatch.setattr("rcnn.files.SETTLED_SECONDS", 600)
    assert [is_cache_hit(), is_cache_hit()] == [False, False]


def test_loader_accesses_files_only_through_the_access_log():
    root = REPOSITORY / "pipeline" / "datasets"
    for path in (*root.glob("*.py"), *root.glob("formats/*.py")):
        if path.stem not in ("files", "download", "export", "synthetic"):
            pattern = r"os\.path\.(isfile|isdir|exists)|\bopen\(|\.exists\(|scandir|listdir"
            assert not re.search(pattern, path.read_text()), path


def test_load_dataset_cached_tracks_drawn_images_and_survives_bit_flips(
    builder, write_format, tmp_path, monkeypatch
):
    monkeypatch.setattr("rcnn.files.SETTLED_SECONDS", -1)
    cache_path = tmp_path / "dataset-cache"

    def load_cached():
        return load_dataset_cached(
            builder.path, read_header=read_header, cache_path=cache_path, code_fingerprint="code"
        )

    builder.write_images("a.jpg")
    builder.write_drawn_image("b.jpg")
    for name in ("a.jpg", "b.jpg"):
        write_format("voc", name)
    assert len(load_cached().samples) == 1
    builder.write_images("b.jpg")
    expected = load_cached()
    assert len(expected.samples) == 2

    content = cache_path.read_bytes()
    for index in range(0, len(content), 7):
        corrupted = bytearray(content)
        corrupted[index] ^= 1 << index % 8
        cache_path.write_bytes(corrupted)
        assert load_cached() == expected


def test_load_dataset_cached_never_hides_a_plugin_or_another_format(builder, tmp_path, is_cache_hit):
    def load_classes(format="auto"):
        options = {"read_header": read_header, "cache_path": tmp_path / "cache", "code_fingerprint": ""}
        return load_dataset_cached(builder.path, format=format, **options).classes

    builder.write_images("a.jpg")
    builder.write_voc("a.xml", CAT)
    items = []
    register_dataset_format("mine")(lambda path: items)
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    for label in ("bird", "fish"):
        items[:] = [{"image": "a.jpg", "boxes": [[1, 2, 30, 40]], "labels": [label]}]
        assert load_classes() == (label,)
    builder.write("b.csv", "filename,class,x1,y1,x2,y2\na.jpg,dog,1,2,30,40")
    assert [load_classes("voc"), load_classes("csv")] == [("cat",), ("dog",)]
