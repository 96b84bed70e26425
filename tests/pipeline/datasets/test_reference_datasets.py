from collections import Counter

import numpy as np
from pycocotools.coco import COCO
from shared_data import DATA, needs_shared
from torchvision.datasets import VOCDetection

from rcnn.datasets.loader import load_dataset
from rcnn.datasets.splits import group_by_split

pytestmark = needs_shared


def test_load_dataset_matches_voc_counts_and_torchvision(tmp_path):
    dataset = load_dataset(DATA / "voc2007")
    splits = group_by_split(dataset)
    counts = {
        name: (len(samples), sum(not item.difficult for sample in samples for item in sample.objects))
        for name, samples in splits.items()
    }
    assert counts == {
        "train": (2500, 6300),
        "val": (1000, 2533),
        "minitrain": (500, 1359),
        "minival": (250, 597),
    }
    assert (len(dataset.classes), dataset.problems) == (20, ())

    (tmp_path / "VOCdevkit").mkdir()
    (tmp_path / "VOCdevkit/VOC2007").symlink_to(DATA / "voc2007")
    reference_dataset = VOCDetection(tmp_path, "2007", "val")
    samples_by_name = {sample.path.name: sample for sample in splits["val"]}
    for index in range(0, len(reference_dataset), 10):
        image, target = reference_dataset[index]
        sample = samples_by_name[reference_dataset.images[index].rpartition("/")[2]]
        assert (sample.width, sample.height) == image.size
        for item, reference in zip(sample.objects, target["annotation"]["object"], strict=True):
            xmin, ymin, xmax, ymax = (
                float(reference["bndbox"][tag]) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            assert item[:3] == (
                reference["name"],
                (xmin - 1, ymin - 1, xmax, ymax),
                reference["difficult"] == "1",
            )


def test_load_dataset_gives_equal_boxes_for_raccoon_xml_and_csv():
    xml, table, both = (
        load_dataset(DATA / "raccoon" / name) for name in ("annotations", "train_labels.csv", "")
    )
    assert (xml.format, table.format) == ("voc", "csv")
    boxes = [
        {sample.path: sorted(sample.objects) for sample in dataset.samples} for dataset in (xml, table, both)
    ]
    assert len(boxes[0]) == 200 and boxes[0] == boxes[1] == boxes[2]
    assert Counter(sample.splits for sample in both.samples) == {("train",): 160, ("test",): 40}


def assert_matches_pycocotools(dataset, file):
    reference_dataset = COCO(file)
    assert {sample.image_id for sample in dataset.samples} == reference_dataset.imgs.keys()
    for sample in dataset.samples:
        for item, reference in zip(sample.objects, reference_dataset.imgToAnns[sample.image_id], strict=True):
            x, y, width, height = reference["bbox"]
            np.testing.assert_allclose(item.box, [x, y, x + width, y + height], atol=0.05)
            name = reference_dataset.cats[reference["category_id"]]["name"]
            assert (item.label, item.crowd, item.area) == (name, reference["iscrowd"], reference["area"])


def test_load_dataset_matches_pycocotools():
    small = DATA / "coco-small"
    ground_truth = DATA / "scoring/coco/truth.json"
    assert_matches_pycocotools(load_dataset(small), small / "annotations/instances_val2017.json")
    assert_matches_pycocotools(load_dataset(ground_truth, require_images=False), ground_truth)


def test_load_dataset_matches_roboflow_yolo_files():
    dataset = load_dataset(DATA / "yolo-small")
    assert (len(dataset.samples), dataset.classes, dataset.problems) == (73, ("Empire-State-building",), ())
    for sample in dataset.samples:
        split = sample.path.parents[1]
        _, x, y, width, height = np.loadtxt(split / "labels" / f"{sample.path.stem}.txt")
        expected = np.array([2 * x - width, 2 * y - height, 2 * x + width, 2 * y + height]) / 2
        [item] = sample.objects
        np.testing.assert_allclose(item.box, expected * ([sample.width, sample.height] * 2), atol=0.05)
        assert sample.splits == (split.name.replace("valid", "val"),)
