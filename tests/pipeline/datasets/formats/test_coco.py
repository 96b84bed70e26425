import pytest

CAT = (1, 10, 20, 40, 40)
EXPECTED = ("cat", 10, 20, 50, 60)


def test_read_coco_accepts_id_gaps_and_skips_unused_category_0(builder):
    builder.write_images("a.jpg", "b.jpg")
    categories = {90: "hair drier", 0: "objects", 7: "train/поезд", 1: "cat"}
    builder.write_coco("labels.json", {"a.jpg": [(90, 0, 0.5, 10.25, 20), CAT], "b.jpg": []}, categories)
    assert builder.load_boxes() == {"a.jpg": [("hair drier", 0, 0.5, 10.25, 20.5), EXPECTED], "b.jpg": []}
    dataset = builder.load()
    assert dataset.classes == ("cat", "train/поезд", "hair drier")
    assert dataset.category_ids == {"cat": 1, "train/поезд": 7, "hair drier": 90}
    assert dataset.problems == ()


def test_read_coco_parses_crowds_areas_and_numeric_strings(builder):
    builder.write_images("a.jpg")
    box = {"image_id": "0", "category_id": 1.0, "bbox": ["10", "20", "40", "40"]}
    rows = [box | {"iscrowd": 1, "area": 700, "segmentation": {"counts": [1, 2]}}, box | {"iscrowd": "0"}]
    builder.write_coco("labels.json", {"a.jpg": []}, annotations=rows)
    objects = builder.load().samples[0].objects
    assert [(o.box, o.crowd, o.area) for o in objects] == [
        (EXPECTED[1:], True, 700),
        (EXPECTED[1:], False, None),
    ]


@pytest.mark.parametrize("name", ["", "annotations", "annotations/instances_train2017.json"])
def test_read_coco_official_layout(builder, name):
    for split in ("train", "val"):
        builder.write_images(f"{split}2017/1.jpg")
        builder.write_coco(f"annotations/instances_{split}2017.json", {"1.jpg": [CAT]})
        builder.write_coco(f"annotations/person_keypoints_{split}2017.json", {"1.jpg": []})
    assert builder.load_splits(name) == {"train2017/1.jpg": "train", "val2017/1.jpg": "val"}
    assert builder.load_problems(name) == []


@pytest.mark.parametrize("name", ["", "train/_annotations.coco.json"])
def test_read_coco_roboflow_layout(builder, name):
    for split in ("train", "valid", "test"):
        builder.write_images(f"{split}/{split}_jpg.rf.0a.jpg")
        builder.write_coco(
            f"{split}/_annotations.coco.json", {f"{split}_jpg.rf.0a.jpg": [CAT]}, {0: "cat", 1: "cat"}
        )
    builder.write("README.roboflow.txt", "This dataset was exported via roboflow.com")
    assert list(builder.load_splits(name).values()) == ["test", "train", "valid"]
    assert (builder.load(name).category_ids, builder.load_problems(name)) == ({"cat": 1}, [])


def test_read_coco_cvat_layout(builder):
    for subset in ("Train", "Validation"):
        builder.write_images(f"images/{subset}/frame_0.png")
        builder.write_coco(f"annotations/instances_{subset}.json", {"frame_0.png": [CAT]})
    assert builder.load_splits() == {
        "images/Train/frame_0.png": "train",
        "images/Validation/frame_0.png": "val",
    }


@pytest.mark.parametrize("written", ["images\\0a-a.jpg", "../../label-studio/media/upload/1/0a-a.jpg"])
def test_read_coco_label_studio_layout_keeps_category_0(builder, written):
    builder.write_images("images/0a-a.jpg")
    builder.write_coco("result.json", {written: [(0, *CAT[1:])]}, {0: "cat", 1: "dog"})
    assert builder.load_boxes() == {"images/0a-a.jpg": [EXPECTED]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"annotations": [{"image_id": 0, "category_id": 5, "bbox": CAT[1:]}]}, "category_id 5"),
        ({"annotations": [{"image_id": 0, "category_id": 1}]}, "annotations[0] has no 'bbox'"),
        ({"annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, None]}]}, "None is not"),
        ({"annotations": [7]}, "annotations[0] cannot be read"),
        ({"images": [{"id": 1}, {"id": 1}]}, "a second image has the id 1"),
        ({"images": []}, "lists no images"),
    ],
)
def test_read_coco_reports_the_location_of_an_invalid_entry(builder, change, cause):
    builder.write_images("a.jpg")
    builder.write_coco("labels.json", {"a.jpg": [CAT]}, **change)
    assert cause in builder.load_error()


def test_read_coco_rejects_an_unnamed_category(builder):
    builder.write_images("a.jpg")
    builder.write_coco("labels.json", {"a.jpg": [CAT]}, {1: None})
    assert "categories[0] cannot be read: a class has no name" in builder.load_error()


def test_read_coco_raises_for_a_corrupt_split_file(builder):
    builder.write_images("a.jpg")
    builder.write_coco("train.json", {"a.jpg": [CAT]})
    builder.write("val.json", '{"images": [')
    assert "val.json: it is not valid JSON" in builder.load_error()


def test_read_coco_reports_unlisted_images_duplicate_classes_and_other_json(builder):
    builder.write_images("a.jpg")
    rows = [{"image_id": image, "category_id": 2, "bbox": CAT[1:]} for image in (0, 9)]
    builder.write_coco("labels.json", {"a.jpg": []}, {1: "cat", 2: "cat"}, annotations=rows)
    builder.write("notes.json", "{}")
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}
    assert set(builder.load_problems()) == {
        ("Box on an image that is not listed, skipped", "labels.json"),
        ("Classes with the same name, merged", "labels.json"),
        ("File not read as labels", "notes.json"),
    }


def test_read_coco_uses_recorded_sizes_without_require_images(builder):
    builder.write_coco("labels.json", {"a.jpg": [CAT]})
    [sample] = builder.load(require_images=False).samples
    assert (sample.width, sample.height, sample.objects[0].box) == (100, 80, EXPECTED[1:])
    assert "image is missing" in builder.load_error()
