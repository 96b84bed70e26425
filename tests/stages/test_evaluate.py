import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shared_data import DATA, needs_shared
from sklearn.metrics import precision_recall_curve

from rcnn.stages.common.structures import Detections, GroundTruth
from rcnn.stages.evaluate import compute_pr_curves, evaluate_detections, evaluate_with_and_without_regression
from rcnn.stages.ops.boxes import as_boxes

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def create_ground_truth(boxes, labels=0, difficult=False, crowds=(), crowd_labels=0):
    boxes = as_boxes(boxes)
    crowds = as_boxes(crowds)
    labels = np.full(len(boxes), labels, int)
    difficult = np.full(len(boxes), difficult, bool)
    return GroundTruth(boxes, labels, difficult, crowds, np.full(len(crowds), crowd_labels, int))


def create_detections(boxes, labels=0, scores=None):
    boxes = as_boxes(boxes)
    scores = np.linspace(0.9, 0.1, len(boxes)) if scores is None else np.array(scores, float)
    return Detections(boxes, np.full(len(boxes), labels, int), scores)


def convert_to_xyxy(xywh, extra=0):
    boxes = np.array(xywh, float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + extra])


def evaluate_coco_files(dataset, results):
    ids = [category["id"] for category in dataset["categories"]]

    def select_image(entries, image):
        image_entries = [entry for entry in entries if entry["image_id"] == image]
        return (
            convert_to_xyxy([e["bbox"] for e in image_entries]),
            [ids.index(e["category_id"]) for e in image_entries],
            image_entries,
        )

    detections = []
    ground_truths = []
    for image in sorted(image["id"] for image in dataset["images"]):
        boxes, labels, image_entries = select_image(results, image)
        detections.append(create_detections(boxes, labels, [entry["score"] for entry in image_entries]))
        boxes, labels, _ = select_image([e for e in dataset["annotations"] if not e["iscrowd"]], image)
        crowds, crowd_labels, _ = select_image([e for e in dataset["annotations"] if e["iscrowd"]], image)
        ground_truths.append(create_ground_truth(boxes, labels, False, crowds, crowd_labels))
    result = evaluate_detections(detections, ground_truths, list(map(str, ids)))
    return [result["map_coco"], result["map_coco50"], result["map_coco75"]]


@needs_shared
def test_evaluate_detections_reproduces_published_coco_results():
    files = (json.loads((DATA / f"scoring/coco/{name}.json").read_text()) for name in ("truth", "detections"))
    assert evaluate_coco_files(*files) == pytest.approx([0.503647, 0.696973, 0.571667], abs=1e-6)


@needs_shared
def test_evaluate_detections_reproduces_published_voc_result():
    def read_tables(directory, columns):
        files = sorted((DATA / "scoring/voc" / directory).glob("*.txt"))
        return [np.loadtxt(file, usecols=range(1, columns + 1), ndmin=2) for file in files]

    ground_truths = [
        create_ground_truth(convert_to_xyxy(rows, extra=1)) for rows in read_tables("groundtruths", 4)
    ]
    detections = [
        create_detections(convert_to_xyxy(rows[:, 1:], extra=1), 0, rows[:, 0])
        for rows in read_tables("detections", 5)
    ]
    assert evaluate_detections(detections, ground_truths, ["person"], voc_iou_threshold=0.3)[
        "map_voc"
    ] == pytest.approx(0.2457, abs=5e-5)


@pytest.mark.parametrize("seed", range(4))
def test_evaluate_detections_matches_pycocotools_with_ties_crowds_and_over_100_detections(seed):
    rng = np.random.default_rng(seed)

    def generate_entries(count):
        for entry_id in range(1, count + 1):
            box = [*rng.integers(0, 30, 2).tolist(), *rng.integers(10, 25, 2).tolist()]
            image, category = rng.integers(1, [4, 3]).tolist()
            yield {"id": entry_id, "image_id": image, "category_id": category, "bbox": box, "area": 99}

    annotations = [{**entry, "iscrowd": int(entry["id"] % 9 == 0)} for entry in generate_entries(20)]
    results = [{**entry, "score": int(rng.integers(30)) / 30} for entry in generate_entries(620)]
    ground_truth = COCO()
    records = [{"id": entry_id} for entry_id in (1, 2, 3)]
    ground_truth.dataset = {"info": {}, "images": records, "categories": records, "annotations": annotations}
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluate_coco_files(ground_truth.dataset, results) == pytest.approx(
        evaluation.stats[:3], abs=1e-12
    )


def test_evaluate_detections_counts_duplicate_as_false_positive():
    result = evaluate_detections([create_detections([A, A, B])], [create_ground_truth([A, B, C])], ["a"])
    assert result["map_voc"] == pytest.approx((1 + 2 / 3) / 3)
    assert result["map_voc07"] == pytest.approx((4 + 3 * 2 / 3) / 11)


@pytest.mark.parametrize("true_positive_count", range(11))
def test_evaluate_detections_includes_exact_recall_levels(true_positive_count):
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(10)]
    result = evaluate_detections(
        [create_detections(boxes[:true_positive_count])], [create_ground_truth(boxes)], ["a"]
    )
    assert result["map_voc07"] == pytest.approx((true_positive_count + 1) / 11 if true_positive_count else 0)


def test_evaluate_detections_matches_at_iou_of_exactly_half():
    result = evaluate_detections([create_detections([0, 0, 10, 5])], [create_ground_truth(A)], ["a"])
    assert [result["map_voc"], result["map_coco50"], result["map_coco75"]] == pytest.approx([1, 1, 0])


@pytest.mark.parametrize(
    ("first", "ground_truth", "expected"),
    [
        (B, create_ground_truth([A, B], difficult=[False, True]), 1),
        ([21, 1, 23, 3], create_ground_truth([A, B], difficult=[False, True]), 0.5),
        ([21, 1, 23, 3], create_ground_truth(A, crowds=B), 1),
        ([21, 1, 23, 3], create_ground_truth(A, crowds=B, crowd_labels=1), 0.5),
        (A, create_ground_truth(A, crowds=[0, 0, 50, 50]), 1),
    ],
    ids=["difficult", "part of a difficult object", "crowd", "another class's crowd", "object in a crowd"],
)
def test_evaluate_detections_ignores_difficult_and_crowd(first, ground_truth, expected):
    result = evaluate_detections([create_detections([first, A])], [ground_truth], ["a", "b"])
    assert [result["map_voc07"], result["map_voc"], result["map_coco"]] == pytest.approx([expected] * 3)


def test_evaluate_detections_handles_classes_without_objects_or_detections(capsys):
    ground_truths = [create_ground_truth([A, B, C], [0, 1, 2], [False, False, True]), create_ground_truth([])]
    result = json.loads(
        json.dumps(
            evaluate_detections(
                [create_detections([A, C], [0, 2]), create_detections([])], ground_truths, "abcd"
            )
        )
    )
    assert [entry["ap_voc"] for entry in result["classes"].values()] == [1, 0, None, None]
    assert [(e["objects"], e["detections"]) for e in result["classes"].values()] == [
        (1, 1),
        (1, 0),
        (0, 1),
        (0, 0),
    ]
    assert result["map_coco"] == pytest.approx(0.5)
    assert evaluate_detections([create_detections([])] * 2, ground_truths, "abcd")["map_coco"] == 0
    assert evaluate_detections([create_detections(A)], [create_ground_truth([])], "a")["map_voc"] is None
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("object_count", "expected_cap"), [(100, 100), (101, 202), (200, 400)])
def test_evaluate_detections_raises_coco_cap_only_above_100_objects_of_one_class(object_count, expected_cap):
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(object_count)] * 2
    labels = np.repeat([0, 1], object_count)
    result = evaluate_detections(
        [create_detections(boxes, labels)], [create_ground_truth(boxes, labels)], "ab"
    )
    assert result["map_coco"] == pytest.approx(1)
    assert (result["coco_max_detections"], result["objects"]) == (expected_cap, 2 * object_count)


def test_evaluate_with_and_without_regression_nests_the_unregressed_metrics():
    metrics = evaluate_with_and_without_regression(
        [create_detections(A)], [create_detections(B)], [create_ground_truth(A)], ["a"]
    )
    assert (metrics["map_voc"], metrics["without_regression"]["map_voc"]) == (1, 0)


def test_compute_pr_curves_matches_scikit_learn():
    random = np.random.default_rng(0)
    boxes = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(60)])
    labels = random.choice([0, 2], 60)
    scores = random.random(60).astype(np.float32)
    is_object = random.random(60) < 0.5
    images = slice(0, 25), slice(25, 60)
    curves = compute_pr_curves(
        [create_detections(boxes[rows], labels[rows], scores[rows]) for rows in images],
        [create_ground_truth(boxes[rows][is_object[rows]], labels[rows][is_object[rows]]) for rows in images],
    )
    assert len(curves["labels"]) == is_object.sum()
    for label in (0, 2):
        precision, recall, thresholds = precision_recall_curve(
            is_object[labels == label], scores[labels == label]
        )
        rows = curves["labels"] == label
        indices = np.searchsorted(thresholds, curves["scores"][rows])
        assert curves["precision"][rows] == pytest.approx(precision[indices])
        assert curves["recall"][rows] == pytest.approx(recall[indices])
