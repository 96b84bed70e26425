"""No metric includes an image that the model was trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from experiments import FINETUNE_OPTIONS, IMAGE_COUNTS, rcnn

from rcnn.inference.model_file import read_model_file, write_model_file

KEEP_OPTIONS = (*FINETUNE_OPTIONS, "finetune.keep=true")


def evaluate_model(model_path, project, *options, ok=True):
    return rcnn(
        "evaluate", "--json", "--model", model_path, "--data", project.data_directory, *options, ok=ok
    )


def remove_from_training_split(project, name):
    path = project.data_directory / "ImageSets" / "Main" / "train.txt"
    path.write_text(path.read_text().replace(f"{name}\n", ""))


def test_evaluate_model_excludes_training_images_under_any_name(trained_project, untrained_project):
    project = untrained_project
    shutil.rmtree(project.data_directory / "ImageSets")
    project.get_image_path("train000").rename(project.get_image_path("renamed"))
    annotation_path = project.get_annotation_path("train000").rename(project.get_annotation_path("renamed"))
    annotation_path.write_text(annotation_path.read_text().replace("train000", "renamed"))
    result = evaluate_model(trained_project.model_path, project)
    metrics = json.loads(result.stdout)
    assert metrics["excluded_training_images"] == IMAGE_COUNTS["train"]
    assert metrics["images"] == IMAGE_COUNTS["val"]
    assert metrics["map_coco"] == trained_project.run_json("evaluate")["map_coco"]
    assert "Left out 16 of 22 images" in result.stderr


def test_evaluate_model_rejects_a_split_of_only_training_images(trained_project):
    result = evaluate_model(trained_project.model_path, trained_project, "--split", "train", ok=False)
    assert "trained on all 16" in result.stderr


def test_version_1_model_is_evaluated_with_a_warning(trained_project, monkeypatch):
    model_file = replace(read_model_file(trained_project.model_path), training_image_digests=None)
    with monkeypatch.context() as patch:
        patch.setattr("rcnn.inference.model_file.FORMAT_VERSION", 1)
        write_model_file(Path("old.rcnn"), model_file)
    result = evaluate_model("old.rcnn", trained_project)
    assert json.loads(result.stdout)["excluded_training_images"] is None
    assert "does not record its training images" in result.stderr


def test_copies_of_training_images_in_an_explicit_split_are_excluded(project):
    shutil.copy(project.get_image_path("train002"), project.get_image_path("val004"))
    metrics = project.run_json("evaluate")
    assert (metrics["excluded_training_images"], metrics["images"]) == (1, IMAGE_COUNTS["val"] - 1)
    for index in range(IMAGE_COUNTS["val"]):
        shutil.copy(project.get_image_path("train002"), project.get_image_path(f"val{index:03}"))
    assert "none can be evaluated" in project.run("evaluate", ok=False).stderr


@pytest.mark.usefixtures("narrow_fc_layers")
def test_kept_network_records_its_images_and_is_dropped_when_one_is_evaluated(project):
    project.run("finetune", *FINETUNE_OPTIONS)
    remove_from_training_split(project, "train003")
    assert "finetune" not in project.run_and_list_steps("train", "-o", project.model_path, *KEEP_OPTIONS)
    assert len(read_model_file(project.model_path).training_image_digests) == IMAGE_COUNTS["train"]

    shutil.copy(project.get_image_path("train003"), project.get_image_path("val000"))
    assert "finetune" in project.run_and_list_steps("finetune", *KEEP_OPTIONS)


@pytest.mark.usefixtures("narrow_fc_layers")
def test_network_with_a_corrupt_image_record_is_not_kept(project):
    project.run("finetune", *FINETUNE_OPTIONS)
    remove_from_training_split(project, "train003")
    assert project.get_status(*KEEP_OPTIONS)["finetune"] == ("fresh", "kept by finetune.keep")
    [record_path] = project.cache_directory.glob("ledger/*/training-images/*")
    record_path.write_bytes(record_path.read_bytes()[:-25])
    assert project.get_status(*KEEP_OPTIONS)["finetune"][0] == "stale"
