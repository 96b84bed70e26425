"""The errors, warnings and estimates that precede any work."""

import re
import shutil

import pytest
import safetensors.numpy
import torch
from experiments import FINETUNE_OPTIONS, rcnn

from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings


def test_missing_dataset_error_suggests_init_and_demo():
    stderr = rcnn("svm", ok=False).stderr
    assert "rcnn init" in stderr
    assert "make demo" in stderr


def test_dataset_without_objects_is_rejected(untrained_project):
    for path in untrained_project.list_annotation_paths("train*"):
        path.write_text("<annotation></annotation>")
    assert "no labeled objects" in untrained_project.run("train", ok=False).stderr
    assert not untrained_project.list_artifacts()


def test_truncated_image_is_rejected(untrained_project):
    path = untrained_project.get_image_path("val005")
    path.write_bytes(path.read_bytes()[:2000])
    assert "val005.jpg" in untrained_project.run("train", ok=False).stderr
    assert not untrained_project.list_artifacts()


def test_missing_layers_are_named_with_the_remedy(untrained_project):
    stderr = untrained_project.run("svm", "--set", "svm.layer=fc7", ok=False).stderr
    assert "lacks fc6, fc7, which must be" in stderr
    weights = load_weights(BackboneSettings(weights="random"))
    without_conv4 = {key: array for key, array in weights.items() if "features.8" not in key}
    safetensors.numpy.save_file(without_conv4, "partial.safetensors")
    stderr = untrained_project.run("svm", "--set", "backbone.weights=partial.safetensors", ok=False).stderr
    assert "lacks conv4" in stderr
    assert "finetune.frozen=3" in stderr
    assert not untrained_project.list_artifacts()


def test_uncovered_objects_are_reported_with_the_setting(project):
    project.add_object("train000", "disc", (5, 5, 9, 9))
    assert re.search("too small for any proposal.*proposals.min_side.*train000", project.run("status").stderr)
    assert "Raise proposals.limit" in project.run("proposals", "--set", "proposals.limit=1").stdout


def test_identical_images_in_both_splits_are_reported(project):
    shutil.copy(project.get_image_path("train002"), project.get_image_path("val004"))
    assert re.search("identical.*val004.*train002", project.run("status").stderr)


def test_long_run_logs_time_disk_and_speed_tips_first(untrained_project, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("rcnn.engine.preflight._measure_gflops", lambda: 100.0)
    monkeypatch.setattr("rcnn.engine.runner.Runner._update_step", interrupt)
    options = "--jobs", 1, *FINETUNE_OPTIONS, "finetune.steps=70000", "finetune.frozen=0"
    stderr = untrained_project.run("train", *options, ok=False).stderr
    assert re.search(r"Estimate: about \d+\.\d h on 1 CPU core, and 1\.\d GB of disk", stderr)
    assert "proposals.limit=" in stderr
    assert "finetune.frozen=5" in stderr


def test_unavailable_device_is_an_error(project):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    assert "no cuda device" in project.run("svm", "--device", "cuda", ok=False).stderr
