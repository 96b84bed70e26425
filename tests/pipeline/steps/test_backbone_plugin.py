"""A backbone plugin in the presets, the cache and the model file."""

import sys

import h5py
import numpy as np
import pytest
import torch
from experiments import Project, rcnn, train_and_evaluate_model
from torch import nn

from rcnn import Detector
from rcnn.inference.model_file import read_model_file

CONFIG = """
[data]
path = "data"
[proposals]
limit = 20
size = 64
min_side = 4
[warp]
size = 64
context = 4
[backbone]
name = "tiny"
[features]
size = 96
[finetune]
positives = 2
background = 2
[heads]
width = 8
[rpn]
steps = 2
width = 8
training_limit = 20
"""
PLUGIN_SOURCE = """
import os

import torch
from torch import nn

import rcnn

@rcnn.register_backbone("tiny")
def create_tiny(width=4):
    open("factory-called", "w").close()
    module = nn.Sequential(nn.Conv2d(3, width, 8, 8), nn.BatchNorm2d(width), nn.Tanh())
    module.append(nn.Conv2d(width, 4, 2, 2))
    if os.path.exists("checkpoint.pth"):
        module[0].load_state_dict(torch.load("checkpoint.pth"))
    return module
"""
PLUGIN = "--plugin", "tiny_backbone.py"
FINETUNE = "finetune.steps=2", "finetune.frozen=2"
KEEP = *PLUGIN, "--set", *FINETUNE, "finetune.keep=true"


@pytest.fixture
def plugin_project(tmp_path, monkeypatch, narrow_fc_layers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "tiny_backbone.py").write_text(PLUGIN_SOURCE)
    yield Project.create(tmp_path, CONFIG, image_counts={"train": 4, "val": 1})
    sys.modules.pop("tiny_backbone", None)


def edit_plugin(project, old, new):
    assert old in PLUGIN_SOURCE
    (project.directory / "tiny_backbone.py").write_text(PLUGIN_SOURCE.replace(old, new))


def save_checkpoint():
    torch.save(nn.Conv2d(3, 4, 8, 8).state_dict(), "checkpoint.pth")


@pytest.mark.parametrize(
    ("preset", "part"), [("classic", "network"), ("fast", "backbone"), ("faster", "backbone")]
)
def test_finetuning_changes_only_the_later_layers(plugin_project, preset, part):
    train_and_evaluate_model(plugin_project, *PLUGIN, "--preset", preset, "--set", *FINETUNE)
    stored = read_model_file(plugin_project.model_path).parts[part]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        initial = sys.modules["tiny_backbone"].create_tiny().state_dict()
    changed = [key for key, tensor in initial.items() if not np.array_equal(tensor, stored[f"plugin.{key}"])]
    assert changed == ["1.weight", "1.bias", "3.weight", "3.bias"]


@pytest.mark.parametrize("preset", ["classic", "shared"])
def test_model_file_ignores_a_new_initialization_and_rejects_a_new_architecture(plugin_project, preset):
    plugin_project.train(*PLUGIN, "--preset", preset)
    image_path = plugin_project.get_image_path(plugin_project.list_annotation_paths()[0].stem)
    expected = Detector.load(plugin_project.model_path, "cpu")(image_path, threshold=0)
    save_checkpoint()
    actual = Detector.load(plugin_project.model_path, "cpu")(image_path, threshold=0)
    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)

    edit_plugin(plugin_project, "nn.Tanh", "nn.ReLU")
    result = rcnn("detect", "--model", plugin_project.model_path, *PLUGIN, "--", image_path, ok=False)
    assert "The backbone plugin 'tiny' no longer has the architecture" in result.stderr


@pytest.mark.parametrize("preset", ["classic", "shared"])
def test_status_covers_the_code_parameters_and_seed_without_calling_the_factory(plugin_project, preset):
    options = *PLUGIN, "--preset", preset
    plugin_project.run("features", *options)
    marker_path = plugin_project.directory / "factory-called"
    marker_path.unlink()
    assert plugin_project.run_and_list_steps("features", *options) == []
    for key in "backbone.tiny.width", "backbone.seed":
        assert f"{key} changed" in plugin_project.get_status(*options, "--set", f"{key}=8")["features"][1]
    edit_plugin(plugin_project, "nn.Tanh", "nn.ReLU")
    assert "code changed in the backbone plugin 'tiny'" in plugin_project.get_status(*options)["features"][1]
    assert not marker_path.exists()


@pytest.mark.parametrize(("preset", "kind"), [("classic", "pool5"), ("shared", "map")])
def test_changed_checkpoint_rebuilds_all_features(plugin_project, preset, kind):
    options = *PLUGIN, "--preset", preset
    plugin_project.run("features", *options)
    old_artifacts = plugin_project.list_artifacts(kind)
    save_checkpoint()
    (plugin_project.cache_directory / min(old_artifacts)).unlink()
    assert "The weights of tiny changed" in plugin_project.run("features", *options).stderr
    assert len(plugin_project.list_artifacts(kind) - old_artifacts) == len(old_artifacts)
    newest_path = max(
        plugin_project.cache_directory.glob("backbone/*/*.h5"), key=lambda path: path.stat().st_mtime_ns
    )
    with h5py.File(newest_path) as file:
        np.testing.assert_array_equal(file["weights/plugin.0.bias"], torch.load("checkpoint.pth")["bias"])


def test_finetune_keep_holds_only_for_the_same_plugin_and_weights(plugin_project):
    plugin_project.run("finetune", *KEEP)
    plugin_project.add_object(plugin_project.list_annotation_paths()[0].stem, "disc", (5, 5, 40, 40))
    assert plugin_project.get_status(*KEEP)["finetune"] == ("fresh", "kept by finetune.keep")
    for key in "backbone.tiny.width", "backbone.seed":
        assert "finetune" in plugin_project.list_outdated_stages(*KEEP, f"{key}=8")

    # The edited plugin has the same weights, which another preset stores first.
    edit_plugin(plugin_project, "nn.Tanh", "nn.ReLU")
    plugin_project.run("features", *PLUGIN, "--preset", "shared")
    assert "finetune" in plugin_project.run_and_list_steps("finetune", *KEEP)

    save_checkpoint()
    assert "finetune.keep cannot keep" in plugin_project.run("features", *KEEP, ok=False).stderr
    assert "finetune" in plugin_project.run_and_list_steps("features", *KEEP)


def test_report_after_joint_training_lists_the_parameters(plugin_project):
    options = *PLUGIN, "--preset", "faster", "--set", *FINETUNE, "rpn.training=joint"
    plugin_project.run("report", "-o", "report.html", *options)
    assert "backbone.tiny.width=4" in (plugin_project.directory / "report.html").read_text()


def test_invalid_plugin_stops_before_any_step(plugin_project):
    edit_plugin(plugin_project, "nn.Tanh()", "nn.Threshold(0, torch.nan)")
    result = plugin_project.run("evaluate", *PLUGIN, ok=False)
    assert "The backbone plugin 'tiny' returned a feature map with NaN" in result.stderr
    assert plugin_project.list_artifacts() == set()


@pytest.mark.parametrize(("stage", "frozen_count"), [("features", 5), ("rpn", 2)])
def test_error_in_forward_names_the_image(plugin_project, stage, frozen_count):
    # Only the test images are high enough for this layer.
    edit_plugin(plugin_project, "nn.Tanh()", "nn.AvgPool2d(20, 1)")
    options = *PLUGIN, "--preset", "faster", "--set", f"finetune.frozen={frozen_count}"
    result = plugin_project.run(stage, *options, ok=False)
    assert ".jpg: The backbone plugin 'tiny' raised RuntimeError" in result.stderr
    assert plugin_project.list_artifacts() == plugin_project.list_artifacts("backbone")
