import random
import resource
from xml.etree import ElementTree

import pytest
from pycocotools.coco import COCO

from rcnn.datasets.export import ImageResult, write_labels
from rcnn.stages.common.errors import RcnnError

CLASSES = ["cat", '</name> & "co"', "собака/狗"]
FORMATS = ["voc", "yolo", "coco"]


def make_result(builder, name, label="cat"):
    builder.write_images(name)
    return ImageResult(builder.make_path(name), 100, 80, [[10, 20, 50, 60]], [label], [0.75])


def read_files(builder):
    return {path: path.read_bytes() for path in builder.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("destination", ["images", "images/../../elsewhere/labels"])
@pytest.mark.parametrize("format", FORMATS)
def test_write_labels_round_trips_random_detections(builder, format, destination):
    rng = random.Random(0)
    results = []
    for count, name in enumerate(["none.jpg", "a.jpg", "one/a.jpg", "two/a.jpg", "two/Größe <1>.PNG"]):
        size = rng.randint(50, 4000), rng.randint(50, 99)
        builder.write_images(f"images/{name}", size=size)
        corners = [[rng.uniform(0, 0.45) * side for side in size] for _ in range(3 * count)]
        boxes = [[x, y, x + size[0] / 2, size[1]] for x, y in corners]
        labels = rng.choices(CLASSES, k=len(boxes))
        results.append(
            ImageResult(builder.make_path(f"images/{name}"), *size, boxes, labels, [0.5] * len(boxes))
        )
    write_labels(format, builder.path / destination, CLASSES, results)
    loaded = {sample.path: sample.objects for sample in builder.load(destination).samples}
    assert loaded.keys() == {result.path for result in results}
    for result in results:
        assert [(item.label, list(item.box)) for item in loaded[result.path]] == [
            (label, pytest.approx(box, abs=0.01))
            for label, box in zip(result.labels, result.boxes, strict=True)
        ]


def test_write_labels_follows_the_format_conventions(builder):
    results = [make_result(builder, "a.jpg", CLASSES[1])]
    for format in FORMATS:
        write_labels(format, builder.path / format, CLASSES, results)

    xml = ElementTree.parse(builder.path / "voc/a.xml")
    assert (xml.findtext("filename"), xml.findtext("object/name")) == ("a.jpg", CLASSES[1])
    corners = {tag.tag: tag.text for tag in xml.find("object/bndbox")}
    assert corners == {"xmin": "11", "ymin": "21", "xmax": "50", "ymax": "60"}

    assert list(map(float, builder.make_path("yolo/a.txt").read_text().split())) == [1, 0.3, 0.5, 0.4, 0.5]
    assert builder.make_path("yolo/classes.txt").read_text("utf-8").splitlines() == CLASSES

    instances = COCO(builder.path / "coco/instances.json")
    [row] = instances.loadRes(str(builder.path / "coco/detections.json")).anns.values()
    assert (row["bbox"], row["score"]) == ([10, 20, 40, 40], 0.75)
    assert instances.cats[row["category_id"]]["name"] == CLASSES[1]
    assert instances.imgs[row["image_id"]]["file_name"] == "a.jpg"


@pytest.mark.parametrize(
    ("format", "existing"),
    [("voc", "b.xml"), ("yolo", "b.txt"), ("yolo", "classes.txt"), ("coco", "instances.json")],
)
def test_write_labels_writes_nothing_if_a_file_exists(builder, format, existing):
    results = [make_result(builder, "a.jpg"), make_result(builder, "b.jpg")]
    builder.write(existing, "mine")
    before = read_files(builder)
    with pytest.raises(RcnnError, match=f"{existing} exists"):
        write_labels(format, builder.path, CLASSES, results)
    assert read_files(builder) == before


@pytest.mark.parametrize(
    ("images", "classes", "destination", "cause"),
    [
        (["a.jpg", "A.png"], CLASSES, "out", "would both be written"),
        (["a.jpg", "more/classes.jpg"], CLASSES, "out", "would both be written"),
        (["a.jpg"], ["cat", "two\nlines"], "out", "contains a character"),
        (["a.jpg"], CLASSES, "a.jpg", "not a writable directory"),
    ],
)
def test_write_labels_rejects_invalid_destinations(builder, images, classes, destination, cause):
    results = [make_result(builder, name) for name in images]
    with pytest.raises(RcnnError, match=cause):
        write_labels("yolo", builder.path / destination, classes, results)
    assert len(read_files(builder)) == len(images)


def test_write_labels_rolls_back_after_a_write_error(builder):
    write_labels("voc", builder.path, CLASSES, [make_result(builder, "earlier.jpg")])
    small, large = make_result(builder, "a.jpg"), make_result(builder, "b.jpg")
    large = large._replace(boxes=large.boxes * 9000, labels=large.labels * 9000, scores=large.scores * 9000)
    before = read_files(builder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_labels("voc", builder.path, CLASSES, [small, large])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(builder) == before


def test_write_labels_output_is_ground_truth_only_without_the_manifest(builder):
    builder.write_images("mine.jpg")
    builder.write_voc("mine.xml", ("cat", 1, 1, 9, 9))
    write_labels("voc", builder.path, CLASSES, [make_result(builder, "new.jpg")])
    assert list(builder.load_boxes()) == ["mine.jpg"]
    kind, file = builder.load_problems()[0]
    assert file == "new.xml" and "delete rcnn-detections.jsonl" in kind
    builder.make_path("rcnn-detections.jsonl").unlink()
    assert (list(builder.load_boxes()), builder.load_problems()) == (["mine.jpg", "new.jpg"], [])
