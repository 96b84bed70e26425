"""Labels never match a drawn image, or a same-named image of an unrelated directory."""

import pytest

FORMATS = ["voc", "coco", "yolo", "csv"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("unrelated", ["holiday-images", "holiday", "../Pictures", "."])
def test_match_images_ignores_an_unrelated_neighbor(builder, write_format, format, unrelated):
    builder.write_images(f"{unrelated}/a.jpg")
    write_format(format, "a.jpg", "project")
    assert "unrelated directory" in builder.load_error("project")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("labels", "image", "target"),
    [("project", "project/a.heic", "project"), ("labels", "images/a.heic", "labels"), ("x", "x/a.heic", "")],
)
def test_match_images_does_not_substitute_an_unsupported_image(
    builder, write_format, format, labels, image, target
):
    builder.write_images("holiday-images/a.jpg")
    builder.write(image, "")
    write_format(format, "a.heic", labels)
    assert "unsupported format" in builder.load_error(target)


@pytest.mark.parametrize("format", FORMATS)
def test_match_images_prefers_a_converted_image_to_its_unsupported_original(builder, write_format, format):
    builder.write_images("a.jpg")
    builder.write("a.heic", "")
    write_format(format, "a.heic")
    assert list(builder.load_boxes()) == ["a.jpg"]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("labels", "images"),
        ("export", "JPEGImages"),
        ("cats_xml", "cats"),
        ("labels/val", "images/val"),
        ("x/xml", "x"),
    ],
)
def test_match_neighbor_images_prefers_a_related_directory(builder, write_format, labels, images):
    builder.write_images(f"{images}/a.jpg", "holiday-images/a.jpg")
    write_format("voc", "a.jpg", labels)
    assert [sample.path for sample in builder.load(labels).samples] == [builder.path / images / "a.jpg"]


def test_match_neighbor_images_uses_the_recorded_directory(builder, write_format):
    builder.write_images("monday/a.jpg", "holiday/a.jpg")
    write_format("coco", "C:/work/monday/a.jpg", "project")
    assert list(builder.load_boxes("project")) == ["monday/a.jpg"]


def test_load_dataset_ignores_neighbors_if_some_images_are_present(builder, write_format):
    builder.write_images("project/a.jpg", "images/b.jpg", "images/c.jpg")
    for name in "abc":
        write_format("voc", f"{name}.jpg", "project")
    assert list(builder.load_boxes("project")) == ["a.jpg"]


def test_match_images_ignores_images_of_another_labeled_directory(builder, write_format):
    builder.write_images("dogs/1.jpg", "dogs/2.jpg")
    write_format("voc", "1.jpg", "dogs")
    write_format("voc", "2.jpg", "cats")
    assert list(builder.load_boxes()) == ["dogs/1.jpg"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("drawn", ["labels/a.jpg", "found/a.jpg", "images/a.png", "images/a.webp"])
@pytest.mark.parametrize("target", ["", "labels"])
def test_match_images_ignores_drawn_images(builder, write_format, format, drawn, target):
    builder.write_images("images/a.jpg")
    write_format(format, "a.jpg", "labels")
    builder.write_drawn_image(drawn)
    assert list(builder.load_boxes(target)) == ["images/a.jpg"]
    builder.make_path("images/a.jpg").unlink()
    assert "No labeled images" in builder.load_error(target)


@pytest.mark.parametrize("split", ["images", "../elsewhere"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_load_dataset_does_not_use_a_drawn_image_as_background(builder, write_format, split, suffix):
    builder.write("data.yaml", f"train: {split}\nnames: [cat]")
    builder.write_images(f"{split}/a.jpg")
    write_format("yolo", "a.jpg", split)
    builder.write_drawn_image(f"{split}/found/b.{suffix}")
    assert [sample.path.name for sample in builder.load().samples] == ["a.jpg"]


def test_match_images_ignores_a_drawn_image_at_an_absolute_path(builder):
    builder.write_drawn_image("../../../far/a.jpg")
    builder.write_voc("a.xml", ("cat", 1, 1, 9, 9), head=f"<path>{builder.path.parents[2]}/far/a.jpg</path>")
    assert "image is missing" in builder.load_error()
