"""`rcnn evaluate --model` and `--detections`."""

import json
import shutil

import numpy as np
import pytest
from experiments import IMAGE_COUNTS, MIN_TRAINED_MAP, compute_iou, rcnn
from shared_data import DATA, needs_shared

from rcnn import Detector


def run_evaluate(*arguments):
    """Return the metrics and the standard error."""
    result = rcnn("evaluate", "--json", *arguments)
    return json.loads(result.stdout), result.stderr


def compute_reference_ap(detections_by_image, ground_truth_by_image, label):
    """Return the 11-point average precision, as the VOC 2007 development kit defines it."""
    matches = []
    object_count = 0
    for detections, (labels, boxes) in zip(detections_by_image, ground_truth_by_image, strict=True):
        detections = detections[detections.labels == label]
        object_boxes = boxes[labels == label]
        object_count += len(object_boxes)
        matched_indices = set()
        for score, ious in zip(detections.scores, compute_iou(detections.boxes, object_boxes), strict=True):
            is_true_positive = ious.max(initial=0) >= 0.5 and ious.argmax() not in matched_indices
            if is_true_positive:
                matched_indices.add(ious.argmax())
            matches.append((score, is_true_positive))
    true_positive_counts = np.cumsum(
        [is_true_positive for _, is_true_positive in sorted(matches, reverse=True)]
    )
    precision = true_positive_counts / np.arange(1, len(matches) + 1)
    recall = true_positive_counts / object_count
    return np.mean([precision[recall >= level / 10].max(initial=0) for level in range(11)])


@pytest.mark.parametrize("fixture_name", ["trained_project", "trained_shared_project"])
def test_reported_ap_matches_a_reference_computed_from_the_annotation_files(request, fixture_name):
    project = request.getfixturevalue(fixture_name)
    detector = Detector.load(project.model_path, device="cpu")
    names = [f"val{index:03}" for index in range(IMAGE_COUNTS["val"])]
    detections = [detector(project.get_image_path(name), threshold=0) for name in names]
    ground_truth = list(map(project.read_ground_truth, names))
    expected = {label: compute_reference_ap(detections, ground_truth, label) for label in detector.classes}
    actual = {label: values["ap_voc07"] for label, values in project.run_json("evaluate")["classes"].items()}
    assert actual == pytest.approx(expected)
    assert np.mean(list(expected.values())) > MIN_TRAINED_MAP


def test_model_file_reproduces_every_metric_of_its_training_run(trained_project):
    metrics, _ = run_evaluate("--model", trained_project.model_path, "--data", trained_project.data_directory)
    expected = trained_project.run_json("evaluate")
    del expected["artifact"]
    assert metrics == expected
    assert metrics["map_voc07"] > MIN_TRAINED_MAP
    assert metrics["map_coco"] != metrics["without_regression"]["map_coco"]


def test_unsplit_dataset_is_used_whole_and_unmatched_classes_are_reported(trained_project, untrained_project):
    shutil.rmtree(untrained_project.data_directory / "ImageSets")
    for path in untrained_project.list_annotation_paths():
        path.write_text(path.read_text().replace(">disc<", ">ring<").replace(">square<", ">Square<"))
    metrics, stderr = run_evaluate(
        "--model", trained_project.model_path, "--data", untrained_project.data_directory
    )
    assert "all (22 images)" in stderr
    assert "only in the model, not evaluated: disc" in stderr
    assert "only in the data, not evaluated: ring" in stderr
    assert list(metrics["classes"]) == ["Square", "triangle"]
    assert metrics["map_voc07"] > MIN_TRAINED_MAP


def test_exported_detections_have_the_metrics_of_the_model(trained_project):
    image_paths = sorted((trained_project.data_directory / "JPEGImages").glob("val*"))
    options = "--model", trained_project.model_path, "--threshold", 0, "--save-labels", "coco", "out"
    rcnn("detect", *image_paths, *options)
    metrics, _ = run_evaluate("--detections", "out/detections.json", "--data", trained_project.data_directory)
    expected = trained_project.run_json("evaluate")
    for name in ("map_voc07", "map_voc", "map_coco"):
        assert metrics[name] == pytest.approx(expected[name])


@needs_shared
def test_results_file_gives_the_published_coco_metrics_without_images():
    directory = DATA / "scoring" / "coco"
    metrics, _ = run_evaluate(
        "--detections", directory / "detections.json", "--data", directory / "truth.json"
    )
    actual = [metrics[name] for name in ("map_coco", "map_coco50", "map_coco75")]
    assert actual == pytest.approx([0.503647, 0.696973, 0.571667], abs=1e-6)
