"""Tool-specific conventions in label files."""

import json

import pytest

EXPECTED = ("cat", 10, 20, 50, 60)
YOLO_BOX = "0.3 0.5 0.4 0.5"
CSV_HEADER = "filename,class,x1,y1,x2,y2\n"


def write_label_studio_export(builder, categories, class_names=None):
    builder.write_images("images/a.jpg")
    builder.write("classes.txt", "\n".join(class_names or [name for _, name in categories]))
    rows = [{"id": class_id, "name": name} for class_id, name in categories]
    builder.write("notes.json", json.dumps({"categories": rows}))
    builder.write("labels/a.txt", f"1 {YOLO_BOX}")


def write_coco_annotations(builder, *annotations):
    builder.write_images("a.jpg")
    rows = [{"image_id": 0, "category_id": 1} | annotation for annotation in annotations]
    builder.write_coco("labels.json", {"a.jpg": []}, annotations=rows)


def list_problem_kinds(builder):
    return " ".join(kind for kind, _ in builder.load_problems())


@pytest.mark.parametrize("target", ["", "classes.txt", "labels"])
@pytest.mark.parametrize("categories", [[(1, "cat"), (2, "dog")], [("7", "dog"), (0, "ant"), ("1", "cat")]])
def test_read_class_list_uses_the_ids_in_notes_json(builder, categories, target):
    write_label_studio_export(builder, categories)
    assert (builder.load_boxes(target), builder.load_problems(target)) == ({"images/a.jpg": [EXPECTED]}, [])


def test_read_class_list_allows_renaming_when_ids_are_line_indices(builder):
    write_label_studio_export(builder, [(0, "dog"), (1, "kat")], ["dog", "cat"])
    assert builder.load_boxes() == {"images/a.jpg": [EXPECTED]}


@pytest.mark.parametrize(
    ("categories", "class_names", "cause"),
    [
        ([(1, "kat"), (2, "dog")], ["cat", "dog"], "class ids are ambiguous"),
        ([(0, "dog"), (1, "cat")], ["cat", "dog"], "class ids are ambiguous"),
        ([("1", "cat"), (1, "dog")], None, "both have the id 1"),
        ([("one", "cat")], None, "integer `id`"),
    ],
)
def test_read_class_list_rejects_ambiguous_ids(builder, categories, class_names, cause):
    write_label_studio_export(builder, categories, class_names)
    assert cause in builder.load_error()


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize(
    ("rotation", "expected"),
    [
        (0.0, (30, 30, 70, 50)),
        (180, (30, 30, 70, 50)),
        ("", (30, 30, 70, 50)),
        (90.0, (40, 20, 60, 60)),
        (30, (27.68, 21.34, 72.32, 58.66)),
        (330, (27.68, 21.34, 72.32, 58.66)),
    ],
)
def test_enclose_rotated_box_applies_cvat_rotation(builder, format, rotation, expected):
    if format == "coco":
        write_coco_annotations(builder, {"bbox": [30, 30, 40, 20], "attributes": {"rotation": rotation}})
    else:
        builder.write_images("a.jpg")
        builder.write_voc(
            "a.xml",
            "<object><name>cat</name><bndbox><xmin>31</xmin><ymin>31</ymin><xmax>70</xmax><ymax>50</ymax>"
            "</bndbox><attributes><attribute><name>track_id</name><value>45</value></attribute>"
            f"<attribute><name>rotation</name><value>{rotation}</value></attribute></attributes></object>",
        )
    assert builder.load_boxes() == {"a.jpg": [("cat", *expected)]}


@pytest.mark.parametrize("rotation", ["n/a", float("nan")])
def test_enclose_rotated_box_rejects_non_numeric_rotation(builder, rotation):
    write_coco_annotations(builder, {"bbox": [30, 30, 40, 20], "attributes": {"rotation": rotation}})
    assert "`rotation` must be an angle in degrees" in builder.load_error()


def test_read_coco_marks_ignored_objects_difficult(builder):
    write_coco_annotations(builder, {"bbox": [1, 1, 9, 9], "ignore": 1}, {"bbox": [2, 2, 9, 9], "ignore": 0})
    assert [item.difficult for item in builder.load().samples[0].objects] == [True, False]


def test_read_coco_scales_normalized_boxes(builder):
    write_coco_annotations(builder, {"bbox": [0.1, 0.25, 0.4, 0.5], "area": 1600}, {"bbox": [0, 0, 1, 1]})
    assert builder.load_boxes() == {"a.jpg": [EXPECTED, ("cat", 0, 0, 100, 80)]}
    assert builder.load().samples[0].objects[0].area is None
    assert "fractions" in list_problem_kinds(builder)


def test_read_coco_keeps_a_single_pixel_box(builder):
    write_coco_annotations(builder, {"bbox": [0, 0, 1, 1]})
    assert builder.load_boxes() == {"a.jpg": [("cat", 0, 0, 1, 1)]}


@pytest.mark.parametrize(("box", "cause"), [((9, 9, 30, 30), "in pixels"), ((0.8, 0.8, 0.4, 0.4), "not fit")])
def test_read_coco_rejects_ambiguous_normalized_boxes(builder, box, cause):
    builder.write_images("a.jpg", "b.jpg")
    builder.write_coco("labels.json", {"a.jpg": [(1, 0.1, 0.25, 0.4, 0.5)], "b.jpg": [(1, *box)]})
    assert "fractions of the image size" in builder.load_error() and cause in builder.load_error()


@pytest.mark.parametrize("format", ["voc", "coco", "yolo", "csv"])
def test_repair_objects_counts_a_repeated_row_once(builder, write_format, format):
    builder.write_images("a.jpg")
    write_format(format, "a.jpg", repeat_count=3)
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}
    assert list_problem_kinds(builder) == "Repeated box, counted once"


@pytest.mark.parametrize("format", ["voc", "coco", "yolo", "csv"])
@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("a%20b%C3%A9.jpg", "a bé.jpg"),
        ("a b.jpg", "a%20b.jpg"),
        ("x%2Fa.jpg", "x%2Fa.jpg"),
        ("5%.jpg", "5%.jpg"),
    ],
)
def test_match_images_decodes_percent_encoded_names(builder, write_format, format, written, stored):
    builder.write_images(f"images/{stored}")
    write_format(format, written)
    builder.write("train.txt", stored)
    assert (builder.load_boxes(), builder.load_problems()) == ({f"images/{stored}": [EXPECTED]}, [])
    assert list(builder.load_splits().values()) == ["train"]


@pytest.mark.parametrize(
    "written",
    [
        "/data/local-files/?d=day%202/a%20b.jpg",
        "/data/local-files/?d=day%202%5Ca%20b.jpg",
        "https://bucket.example/day%202/a%20b.jpg?signature=x/y.z",
    ],
)
def test_match_images_resolves_urls_among_same_named_images(builder, write_format, written):
    builder.write_images("day 1/a b.jpg", "day 2/a b.jpg")
    write_format("coco", written)
    assert list(builder.load_boxes()) == ["day 2/a b.jpg"]


def test_match_images_prefers_the_literal_name(builder):
    builder.write_images("a%20b.jpg", "a b.jpg")
    builder.write("boxes.csv", f"{CSV_HEADER}a%20b.jpg,cat,10,20,50,60\na b.jpg,dog,10,20,50,60")
    assert builder.load_boxes() == {"a%20b.jpg": [EXPECTED], "a b.jpg": [("dog", *EXPECTED[1:])]}


def test_list_split_images_decodes_percent_encoded_rows(builder, write_format):
    builder.write_images("a b.jpg")
    write_format("yolo", "a b.jpg")
    builder.write("data.yaml", "train: train.txt\nnames: [cat]")
    builder.write("train.txt", "./a%20b.jpg")
    assert (builder.load_splits(), builder.load_problems()) == ({"a b.jpg": "train"}, [])


@pytest.mark.parametrize(
    ("format", "orientation", "size", "is_ambiguous"),
    [
        ("yolo", 1, (100, 80), False),
        ("yolo", 6, (100, 80), True),
        ("csv", 8, (100, 80), True),
        ("coco", 3, (100, 80), True),
        ("coco", 2, (100, 80), True),
        ("coco", 6, (90, 90), True),
        ("coco", 6, (100, 80), False),
        ("coco", 6, (80, 100), False),
    ],
)
def test_repair_objects_reports_ambiguous_exif_orientation(
    builder, write_format, format, orientation, size, is_ambiguous
):
    builder.write_images("a.jpg", size=size, orientation=orientation)
    write_format(format, "a.jpg")
    assert ("whether the tool applied the EXIF orientation" in list_problem_kinds(builder)) == is_ambiguous
