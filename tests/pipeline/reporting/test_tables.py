"""Every printed mAP comes with the object count and its qualifications."""

import json
from pathlib import Path

from experiments import rcnn


def test_commands_print_the_object_count_and_flag_a_small_set(project):
    metrics = project.run_json("evaluate")
    object_count = sum(entry["objects"] for entry in metrics["classes"].values())
    assert (metrics["objects"], metrics["images"]) == (object_count, 6)
    assert metrics["map_voc07_interval"]["reliable"] is False
    project.run("report")
    outputs = [project.run(command).stdout for command in ("evaluate", "train")]
    for text in (*outputs, Path("report.html").read_text()):
        assert f"Evaluated on {object_count} objects in 6 images" in text
        assert "too small" in text
    row = project.run("compare", "--grid", "svm.c=0.01").stdout.splitlines()[-1]
    assert [value.strip() for value in row.split("|")[-3:-1]] == [str(object_count), "set too small"]


def test_200_exact_detections_score_1_and_the_raised_cap_is_reported():
    rows = [{"image_id": 1, "category_id": 1, "bbox": [20 * index, 0, 10, 10]} for index in range(200)]
    ground_truth = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 4000, "height": 20}],
        "categories": [{"id": 1, "name": "seed"}],
        "annotations": [{**row, "id": index + 1} for index, row in enumerate(rows)],
    }
    Path("instances.json").write_text(json.dumps(ground_truth))
    Path("results.json").write_text(json.dumps([{**row, "score": 0.9} for row in rows]))
    lines = rcnn("evaluate", "--detections", "results.json", "--data", "instances.json").stdout.splitlines()
    assert lines[-3].split() == ["1.000", "1.000", "1.000", "200", "(mAP)"]
    assert "up to 400 detections" in lines[-2]
    assert "1.000" not in lines[-1]
    assert "too small" in lines[-1]
