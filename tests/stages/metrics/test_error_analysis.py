import numpy as np
import pytest
from random_boxes import create_truth, generate_boxes

from rcnn.stages.common.structures import Detections
from rcnn.stages.evaluate import evaluate_detections
from rcnn.stages.metrics.error_analysis import (
    DetectionType,
    build_tables,
    categorize_detections,
    compute_map_gains,
    select_top_detections,
)
from rcnn.stages.metrics.voc import compute_precision_recall
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.detection_matching import match_detections

FIRST = [0, 0, 10, 10]
SECOND = [20, 0, 30, 10]
BACKGROUND_BOX = [50, 50, 60, 60]


def create_ranked_detections(boxes, labels=None):
    labels = np.zeros(len(boxes), int) if labels is None else np.array(labels)
    return Detections(as_boxes(boxes), labels, np.linspace(0.9, 0.5, len(boxes)))


def test_categorize_detections_returns_types_and_objects():
    predicted = create_ranked_detections(
        [FIRST, [0, 0, 10, 11], [0, 0, 10, 30], SECOND, BACKGROUND_BOX, [20, 0, 30, 200]], [0] * 5 + [1]
    )
    ground_truth = create_truth([FIRST, SECOND], [0, 1])
    types, objects = categorize_detections(predicted, ground_truth, match_detections(predicted, ground_truth))
    expected = (
        DetectionType.TRUE_POSITIVE,
        DetectionType.DUPLICATE,
        DetectionType.LOCALIZATION,
        DetectionType.OTHER_CLASS,
        DetectionType.BACKGROUND,
        DetectionType.BACKGROUND,
    )
    assert (tuple(types), objects.tolist()) == (expected, [0, 0, 0, 1, -1, -1])
    empty = create_truth([])
    types, _ = categorize_detections(predicted, empty, match_detections(predicted, empty))
    assert set(types) == {DetectionType.BACKGROUND}


@pytest.mark.parametrize(
    ("boxes", "second_rank", "stage", "gain"),
    [
        ([FIRST], np.inf, "proposals", 5 / 11),
        ([FIRST], 1, "classifier", 5 / 11),
        ([BACKGROUND_BOX, FIRST, SECOND], 1, "classifier", 1 / 3),
        ([FIRST, [20, 0, 30, 30]], 1, "regression", 5 / 11),
        ([FIRST, FIRST, SECOND], 1, "nms", 5 / 33),
    ],
)
def test_compute_map_gains_attributes_an_error_to_one_stage(boxes, second_rank, stage, gain):
    tables = build_tables(
        [create_ranked_detections(boxes)], [create_truth([FIRST, SECOND])], [np.array([1, second_rank])]
    )
    zero_gains = dict.fromkeys(["proposals", "classifier", "regression", "nms"], 0)
    assert compute_map_gains(*tables) == pytest.approx(zero_gains | {stage: gain})


@pytest.mark.parametrize("seed", range(3))
def test_build_tables_agrees_with_ap_and_gives_bounded_gains(seed):
    rng = np.random.default_rng(seed)
    ground_truths = [create_truth(generate_boxes(rng, 3, 40, 40, 12), [0, 1, 1]) for _ in range(6)]
    predicted = [
        Detections(generate_boxes(rng, 20, 40, 40, 12), np.arange(20) % 2, rng.random(20))
        for _ in ground_truths
    ]
    detections, objects = build_tables(
        predicted, ground_truths, [rng.choice([1, np.inf], 3) for _ in ground_truths]
    )
    metrics = evaluate_detections(predicted, ground_truths, ["a", "b"])
    precision, _ = compute_precision_recall(detections["match_label"][detections["label"] == 1], 12)
    assert np.maximum.accumulate(precision[::-1]).sum() / 12 == pytest.approx(
        metrics["classes"]["b"]["ap_voc"]
    )
    assert all(
        -1e-9 < gain <= 1 - metrics["map_voc07"] for gain in compute_map_gains(detections, objects).values()
    )
    assert np.bincount(select_top_detections(detections, objects)["label"]).tolist() == [6, 12]
