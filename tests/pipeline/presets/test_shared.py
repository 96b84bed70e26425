"""The preset `shared`, and how its model refers to the backbone's weights."""

import re

import numpy as np
import pytest
import safetensors.numpy
from experiments import MIN_TRAINED_MAP, train_and_evaluate_model

from rcnn import Detector, RcnnError
from rcnn.inference.model_file import read_model_file
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings

SMALL_RESNET = "timm/test_resnet"


def save_resnet_weights(path, *, seed):
    safetensors.numpy.save_file(load_weights(BackboneSettings(SMALL_RESNET, "random", seed=seed)), path)


def detect_all(project, **settings):
    return Detector.load(project.model_path, settings=settings)(project.get_image_path("val000"), threshold=0)


@pytest.fixture
def published_weights_path(tmp_path, monkeypatch):
    """A local file that replaces the download of any backbone."""
    path = tmp_path / "published.safetensors"
    save_resnet_weights(path, seed=0)
    monkeypatch.setattr("rcnn.stages.backbones.weights.fetch_published_weights", lambda name: path)
    return path


def test_shared_learns_from_one_feature_map_per_image(shared_project):
    assert train_and_evaluate_model(shared_project) > MIN_TRAINED_MAP
    assert len(shared_project.list_artifacts("map")) == 22
    assert list(shared_project.get_status()) == ["proposals", "features", "svm", "regress", "evaluate"]


def test_new_class_or_moved_box_does_not_rerun_the_backbone(shared_project):
    path = shared_project.get_annotation_path("train000")
    text = re.sub(r"<name>\w+", "<name>added", path.read_text(), count=1)
    path.write_text(re.sub(r"<xmin>\d+", "<xmin>1", text, count=1))
    steps = shared_project.run_and_list_steps("train", "-o", shared_project.model_path)
    assert steps == ["recall", "svm", "regress", "evaluate"]
    assert "added" in Detector.load(shared_project.model_path).classes


def test_pooling_settings_do_not_rerun_the_backbone(shared_project):
    assert shared_project.run_and_list_steps("evaluate", "--set", "pool.grid=2") == [
        "svm",
        "regress",
        "evaluate",
    ]
    assert shared_project.run_and_list_steps("features", "--set", "pool.channels=8") == ["basis"]


def test_missing_stage_and_unused_settings_are_reported(shared_project):
    assert "has no stage finetune" in shared_project.run("finetune", ok=False).stderr
    stderr = shared_project.run("status", "--set", "svm.layer=fc6", "warp.size=99").stderr
    assert "does not use warp.size, svm.layer" in stderr


def test_model_refers_to_published_weights_by_checksum(shared_project, published_weights_path):
    options = "--set", f"backbone.name={SMALL_RESNET}", "backbone.weights=pretrained"
    assert train_and_evaluate_model(shared_project, *options) > 0.2
    assert "backbone" not in read_model_file(shared_project.model_path).parts
    expected = detect_all(shared_project)

    published_weights_path.rename("original.safetensors")
    save_resnet_weights(published_weights_path, seed=1)
    with pytest.raises(RcnnError, match="not the file of timm/test_resnet"):
        Detector.load(shared_project.model_path)
    assert (
        "features --force" in shared_project.run("features", *options, "features.size=128", ok=False).stderr
    )
    actual = detect_all(shared_project, **{"backbone.weights": "original.safetensors"})
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_model_stores_weights_that_came_from_a_file(shared_project, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_resnet_weights(path, seed=0)
    options = "--set", f"backbone.weights={path}"
    shared_project.train(*options, f"backbone.name={SMALL_RESNET}")
    stderr = shared_project.run("features", *options, "backbone.name=test_vit", ok=False).stderr
    assert "do not fit" in stderr
    assert "map-train: done" not in stderr
    path.unlink()
    assert len(detect_all(shared_project))
