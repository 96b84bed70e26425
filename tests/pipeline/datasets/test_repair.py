import numpy as np
import pytest
from PIL import Image

from rcnn.datasets.images.decoding import read_image


def make_size_xml(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


@pytest.mark.parametrize(
    ("corners", "expected", "kind"),
    [
        ((0, 0, 50, 60), [(0, 0, 50, 60)], "Box partly outside its image, clipped"),
        ((11, 21, 103, 81), [(10, 20, 100, 80)], "Box partly outside its image, clipped"),
        ((50, 60, 11, 21), [(10, 20, 50, 60)], "Box with swapped corners, reordered"),
        ((11, 60, 50, 21), [(10, 20, 50, 60)], "Box with swapped corners, reordered"),
        ((30, 21, 30, 60), [], "Box with zero area, skipped"),
        ((101, 21, 150, 60), [], "Box entirely outside its image, skipped"),
    ],
)
def test_repair_objects_reports_every_change(builder, corners, expected, kind):
    builder.write_images("a.jpg")
    builder.write_voc("a.xml", ("cat", *corners))
    assert builder.load_boxes() == {"a.jpg": [("cat", *box) for box in expected]}
    assert builder.load_problems() == [(kind, "a.xml")]


@pytest.mark.parametrize(
    ("head", "problem_count"),
    [
        ("", 0),
        (make_size_xml(0, 0), 0),
        (make_size_xml("", "?"), 0),
        (make_size_xml(80, 100), 1),
        (make_size_xml(640, 480), 1),
        (make_size_xml(200, 160), 1),
    ],
)
def test_repair_objects_prefers_the_image_size_to_the_recorded_size(builder, head, problem_count):
    builder.write_images("a.jpg")
    builder.write_voc("a.xml", ("cat", 11, 21, 50, 60), head=head)
    [sample] = builder.load().samples
    assert (sample.width, sample.height, sample.objects[0].box) == (100, 80, (10, 20, 50, 60))
    assert builder.load_problems() == [("Wrong recorded size, boxes unchanged", "a.xml")] * problem_count


def test_repair_objects_scales_boxes_of_downscaled_images(builder):
    builder.write_images("a.jpg", "b.jpg")
    builder.write_coco(
        "labels.json", {"a.jpg": [(1, 100, 80, 100, 80)], "b.jpg": [(1, 20, 40, 20, 20)]}, size=(200, 160)
    )
    assert builder.load_boxes() == {"a.jpg": [("cat", 50, 40, 100, 80)], "b.jpg": [("cat", 10, 20, 20, 30)]}
    assert (
        builder.load_problems()
        == [("Image scaled down after labeling, boxes scaled with it", "labels.json")] * 2
    )


@pytest.mark.parametrize("head", ["", make_size_xml(80, 100)])
def test_repair_objects_keeps_boxes_of_the_upright_image(builder, head):
    builder.write_images("a.jpg", orientation=6)
    builder.write_voc("a.xml", ("cat", 11, 21, 50, 95), head=head)
    [sample] = builder.load().samples
    assert (sample.width, sample.height, sample.objects[0].box) == (80, 100, (10, 20, 50, 95))
    assert builder.load_problems() == []


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_repair_objects_rotates_boxes_of_the_stored_pixels(builder, orientation):
    stored = Image.new("L", (100, 80))
    exif = Image.Exif()
    stored.paste(255, (10, 5, 40, 25))
    exif[274] = orientation
    stored.save(builder.make_path("a.png"), exif=exif)
    builder.write_voc("a.xml", ("cat", 11, 6, 40, 25), head=make_size_xml(100, 80))
    rows, columns = np.nonzero(read_image(builder.make_path("a.png")).pixels[..., 0])
    assert builder.load_boxes() == {
        "a.png": [("cat", columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
    }
    assert "EXIF rotation" in builder.load_problems()[0][0]


def test_merge_class_spellings_keeps_short_names_distinct(builder):
    builder.write_images("a.jpg")
    spellings = ["cat", "cat", "Cat", "cat.", "ｃａｔ", "A", "a", "cafe\u0301", "caf\u00e9"]
    builder.write_voc("a.xml", *((name, 1, 1, 9, 9 + index) for index, name in enumerate(spellings)))
    assert builder.load().classes == ("A", "a", "caf\u00e9", "cat")
    assert builder.load_problems() == [("Class in another spelling, merged", "a.xml")] * 3
