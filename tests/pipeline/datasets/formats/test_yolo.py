import pytest

ROW = "0 0.3 0.5 0.4 0.5"
EXPECTED = ("cat", 10, 20, 50, 60)


@pytest.fixture
def flat_dataset(builder):
    """The layout that labelImg writes."""
    builder.write_images("a.jpg")
    builder.write("classes.txt", "cat\ndog\n")
    builder.write("a.txt", ROW)
    return builder


@pytest.fixture
def ultralytics(builder):
    for split in ("train", "val"):
        builder.write_images(f"images/{split}/a.jpg")
        builder.write(f"labels/{split}/a.txt", ROW)
    builder.write("data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]")
    return builder


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 0.3 0.5 0.4 0.5\r\n\r\n",
        "0.0\t.3\t5e-1\t0.4\t0.5  # checked",
        "0 0,3 0,5 0,4 0,5",
        "0;0,3;0,5;0,4;0,5",
        "0,0.3,0.5,0.4,0.5",
        "0, 0.3, 0.5, 0.4, 0.5",
        "0 0.1 0.5 0.3 0.25 0.5 0.75",
        "0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5",
    ],
)
def test_read_yolo_parses_rows_and_polygons(flat_dataset, text):
    flat_dataset.write("a.txt", text)
    assert (flat_dataset.load_boxes(), flat_dataset.load_problems()) == ({"a.jpg": [EXPECTED]}, [])


def test_read_yolo_clips_a_value_slightly_above_1(flat_dataset):
    flat_dataset.write("a.txt", "1 0.5 0.5 1.002 1.0")
    assert flat_dataset.load_boxes() == {"a.jpg": [("dog", 0, 0, 100, 80)]}
    assert flat_dataset.load_problems() == [("Box partly outside its image, clipped", "a.txt")]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.txt", "0 30 40 40 40", "40 is not a fraction"),
        ("a.txt", ROW + " 0.9", "sixth value"),
        ("a.txt", "\n0 0.3 0.5", "line 2"),
        ("a.txt", "cat 0.3 0.5 0.4 0.5", "'cat' is not a number"),
        ("a.txt", "2 0.3 0.5 0.4 0.5", "class id 2 (0-based) is not named"),
        ("classes.txt", "", "names no classes"),
        ("classes.txt", "cat\n\ndog", "an empty line"),
        ("classes.txt", "# animals\ncat", "would be class 0"),
        ("classes.txt", "Class names\ncat", "would be class 0"),
        ("classes.txt", "Animals:\ncat", "would be class 0"),
        ("classes.txt", "café".encode("cp1252"), "not UTF-8"),
        ("data.yaml", "nc: 3\nnames: [cat, dog]", "nc is 3 but there are 2"),
        ("data.yaml", "names: cat", "`names` must be a list"),
        ("data.yaml", "names: [cat", "not valid YAML"),
        ("data.yaml", "names: [dog, cat]", "gives 'cat' another id"),
    ],
)
def test_read_yolo_rejects_ambiguous_files(flat_dataset, file, text, cause):
    flat_dataset.write(file, text)
    assert cause in flat_dataset.load_error()


def test_read_yolo_requires_class_names(flat_dataset):
    flat_dataset.make_path("classes.txt").unlink()
    assert "need a classes.txt or data.yaml" in flat_dataset.load_error()


def test_read_yolo_merges_duplicate_class_names(flat_dataset):
    flat_dataset.write("classes.txt", "cat\ncat")
    assert flat_dataset.load().classes == ("cat",)
    assert flat_dataset.load_problems() == [("Classes with the same name, merged", "classes.txt")]


def test_read_yolo_uses_the_class_list_of_each_directory(builder):
    for name, classes in {"monday": "cat\ndog", "tuesday": "dog\ncat"}.items():
        builder.write_images(f"{name}/a.jpg")
        builder.write(f"{name}/a.txt", ROW)
        builder.write(f"{name}/classes.txt", classes)
    assert builder.load_boxes() == {"monday/a.jpg": [EXPECTED], "tuesday/a.jpg": [("dog", *EXPECTED[1:])]}


@pytest.mark.parametrize("name", ["", "data.yaml"])
@pytest.mark.parametrize(
    "yaml",
    [
        "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\nnames:\n  1: no\n  0: cat",
        "train: /content/pets/images/train\nval: C:\\pets\\images\\val\nnc: 2\nnames: ['cat', 'no']",
        "\ufeffTrain: [./Images/Train/]\r\nVAL: images/val # held out\r\nNames:\r\n- cat\r\n- no\r\n",
    ],
)
def test_read_yolo_accepts_data_yaml_variants(ultralytics, yaml, name):
    ultralytics.write("data.yaml", yaml)
    assert ultralytics.load_splits(name) == {"images/train/a.jpg": "train", "images/val/a.jpg": "val"}
    assert (ultralytics.load(name).classes, ultralytics.load_problems(name)) == (("cat", "no"), [])


def test_read_yolo_treats_unlabeled_images_as_background_only_in_listed_splits(ultralytics):
    ultralytics.write_images("images/train/empty.jpg", "images/later/new.jpg")
    assert ultralytics.load_boxes() == {
        "images/train/a.jpg": [EXPECTED],
        "images/train/empty.jpg": [],
        "images/val/a.jpg": [EXPECTED],
    }
    assert ultralytics.load_problems() == [
        ("Image without a label file in a split of data.yaml, used as background", "images/train/empty.jpg"),
        ("Image without labels, skipped", "images/later/new.jpg"),
    ]


def test_read_yolo_skips_an_image_with_unreadable_labels(ultralytics):
    ultralytics.write("labels/train/a.txt", "0 0.3")
    assert ultralytics.load_boxes() == {"images/val/a.jpg": [EXPECTED]}


def test_read_yolo_ignores_keypoints(ultralytics):
    ultralytics.write("data.yaml", "kpt_shape: [2, 2]\nnames: [cat]")
    ultralytics.write("labels/train/a.txt", ROW + " 0.9 0.9 0.8 0.8")
    assert ultralytics.load_boxes()["images/train/a.jpg"] == [EXPECTED]


def test_read_yolo_accepts_data_yaml_outside_the_dataset(ultralytics):
    ultralytics.write(
        "../cfg/pets.yaml", "path: ../my set\ntrain: images/train\nval: images/val\nnames: [cat]"
    )
    assert ultralytics.load_boxes("../cfg/pets.yaml") == {
        f"my set/images/{s}/a.jpg": [EXPECTED] for s in ("train", "val")
    }


def test_read_yolo_rejects_two_different_yaml_files(ultralytics):
    ultralytics.write("other.yaml", "train: images/val\nnames: [cat]")
    assert "Choose one with --data" in ultralytics.load_error()
    assert ultralytics.load_splits("other.yaml")["images/val/a.jpg"] == "train"


def test_read_yolo_roboflow_layout(builder):
    for split in ("train", "valid"):
        builder.write_images(f"{split}/images/a.jpg")
        builder.write(f"{split}/labels/a.txt", ROW)
    builder.write(
        "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
    )
    assert builder.load_splits() == {"train/images/a.jpg": "train", "valid/images/a.jpg": "val"}
    assert builder.load().problems == (
        ("A split's directory or list is missing", "data.yaml", "../test/images"),
    )
    assert builder.load_boxes("valid") == {"images/a.jpg": [EXPECTED]}


def test_read_yolo_cvat_darknet_layout(builder):
    for split in ("train", "valid"):
        builder.write_images(f"obj_{split}_data/frame_0.PNG")
        builder.write(f"obj_{split}_data/frame_0.txt", ROW)
        builder.write(f"{split}.txt", f"data/obj_{split}_data/frame_0.PNG\n")
    builder.write("obj.names", "cat\n")
    assert (list(builder.load_splits().values()), builder.load_problems()) == (["train", "valid"], [])


def test_read_yolo_cvat_ultralytics_layout(ultralytics):
    ultralytics.write("data.yaml", "path: .\nTrain: Train.txt\nValidation: Validation.txt\nnames:\n  0: cat")
    ultralytics.write("Train.txt", "data/images/train/a.jpg\n")
    ultralytics.write("Validation.txt", "data/images/val/a.jpg\n")
    assert (list(ultralytics.load_splits().values()), ultralytics.load_problems()) == (["train", "val"], [])


def test_read_yolo_label_studio_layout(builder):
    builder.write_images("images/0a-a.jpg")
    builder.write("labels/0a-a.txt", ROW)
    builder.write("classes.txt", "cat\n")
    builder.write("notes.json", '{"categories": [{"id": 0, "name": "cat"}], "info": {}}')
    assert builder.load_boxes() == {"images/0a-a.jpg": [EXPECTED]}


def test_drop_misplaced_records_skips_ultralytics_predictions(ultralytics):
    ultralytics.write_images("images/val/empty.jpg")
    for stem in ("a", "empty"):
        ultralytics.write(f"runs/detect/val/labels/{stem}.txt", "1 0.5 0.5 0.2 0.2")
    assert list(ultralytics.load_boxes().values()) == [[EXPECTED], [EXPECTED], []]
    strays = [file for kind, file in ultralytics.load_problems() if "outside its split's directory" in kind]
    assert strays == ["runs/detect/val/labels/a.txt", "runs/detect/val/labels/empty.txt"]


def test_drop_misplaced_records_keeps_an_unconventional_label_directory(ultralytics):
    ultralytics.make_path("labels/val").rename(ultralytics.make_path("labels/valid"))
    assert (list(ultralytics.load_boxes().values()), ultralytics.load_problems()) == (
        [[EXPECTED], [EXPECTED]],
        [],
    )
