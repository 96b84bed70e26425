"""Which steps rerun after a change, and what `status` reports."""

import os
import re
import shutil

import pytest
from experiments import FINETUNE_OPTIONS, IMAGE_COUNTS
from safetensors.numpy import save_file

from rcnn.datasets.synthetic import write_scenes
from rcnn.engine.runner import Runner
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings


def shrink_first_box(project):
    path = project.get_annotation_path("train003")
    path.write_text(re.sub(r"(?<=<xmax>)\d+", lambda xmax: str(int(xmax[0]) - 3), path.read_text(), count=1))


def list_kinds(artifacts):
    return sorted(artifact.partition(os.sep)[0] for artifact in artifacts)


def save_random_weights(path, *, seed):
    save_file(load_weights(BackboneSettings(weights="random", seed=seed)), path)


def test_stage_runs_its_dependencies_and_nothing_else(untrained_project):
    project = untrained_project
    assert list(project.get_status()) == ["proposals", "finetune", "features", "svm", "regress", "evaluate"]
    assert project.get_status()["svm"][0] == "missing"
    steps = project.run_and_list_steps("regress")
    assert steps == ["pool5-truth", "proposals-train", "pool5-train", "regress"]
    assert project.get_status()["proposals"] == (
        "missing",
        "has not run to its end yet; 6 of 22 images to do",
    )
    assert project.run_and_list_steps("evaluate") == ["proposals-test", "pool5-test", "svm", "evaluate"]
    assert project.list_outdated_stages() == []


def test_setting_change_reruns_its_stage_and_reverting_reruns_nothing(project):
    status = project.get_status("--set", "svm.c=0.1")
    assert status["svm"] == ("stale", "svm.c changed from 0.01 to 0.1")
    assert status["evaluate"] == ("stale", "waits for svm")
    assert status["regress"][0] == status["features"][0] == "fresh"
    assert project.run_and_list_steps("evaluate", "--set", "svm.c=0.1") == ["svm", "evaluate"]
    assert project.run_and_list_steps("evaluate") == []
    assert project.run_and_list_steps("evaluate", "--set", "regress.ridge=10") == ["regress", "evaluate"]
    assert project.run_and_list_steps("evaluate", "--set", "detect.nms=0.5") == ["evaluate"]


def test_setting_that_adds_a_step_makes_its_finished_stage_stale(project):
    status = project.get_status(*FINETUNE_OPTIONS)
    assert status["finetune"][0] == "missing"
    assert status["features"][0] == "stale"
    assert "fc-train has not run" in status["features"][1]


def test_force_reruns_one_stage_to_the_same_bytes(project):
    expected = project.list_artifacts()
    assert project.run_and_list_steps("svm", "--force") == ["svm"]
    assert project.list_artifacts() == expected
    assert project.run_and_list_steps("evaluate") == []


def test_touch_does_not_accept_changed_settings(project):
    assert project.run_and_list_steps("svm", "--touch", "--set", "svm.c=0.5") == ["svm"]


def test_result_is_independent_of_jobs(untrained_project, trained_project):
    untrained_project.train("--jobs", 1)
    assert untrained_project.list_artifacts() == trained_project.list_artifacts()
    assert untrained_project.model_path.read_bytes() == trained_project.model_path.read_bytes()


def test_label_edit_recomputes_the_ground_truth_features_of_one_image(project):
    before = project.list_artifacts()
    shrink_first_box(project)
    status = project.get_status()
    assert status["proposals"][0] == "fresh"
    assert status["features"] == ("stale", "ground-truth boxes changed; 1 of 22 images to do")
    project.run("evaluate")
    assert list_kinds(project.list_artifacts() - before) == ["evaluate", "pool5", "regress", "svm"]


def test_added_images_compute_only_their_artifacts(project):
    before = project.list_artifacts()
    shutil.rmtree(project.data_directory / "ImageSets")
    write_scenes(project.data_directory, {**IMAGE_COUNTS, "train": IMAGE_COUNTS["train"] + 2})
    paths = project.run_json("features")["photos"]["JPEGImages/train017.jpg"].values()
    assert list_kinds(project.list_artifacts() - before) == ["pool5"] * 4 + ["proposals"] * 2
    assert len({os.path.relpath(path, project.cache_directory) for path in paths} - before) == 2


def test_image_is_identified_by_content_not_timestamp(project):
    path = project.get_image_path("val000")
    os.utime(path, (0, 0))
    assert project.run_and_list_steps("evaluate") == []
    path.write_bytes(project.get_image_path("val001").read_bytes())
    os.utime(path, (0, 0))
    assert project.get_status()["evaluate"][0] == "stale"


def test_weights_are_identified_by_content_not_path(project):
    save_random_weights("a.safetensors", seed=0)
    save_random_weights("b.safetensors", seed=0)
    project.run("features", "--set", "backbone.weights=a.safetensors")
    options = "--set", "backbone.weights=b.safetensors"
    assert project.run_and_list_steps("features", *options) == []
    save_random_weights("b.safetensors", seed=1)
    assert project.get_status(*options)["features"] == ("stale", "backbone.weights changed")


def test_weights_replaced_between_two_steps_are_reloaded(untrained_project, monkeypatch):
    project = untrained_project
    pool5_steps = []

    def replace_weights_after_first_use(runner, step, state, mark_finished=Runner._mark_finished):
        mark_finished(runner, step, state)
        if step.kind == "pool5" and not pool5_steps:
            pool5_steps.append(step.name)
            save_random_weights("weights.safetensors", seed=2)

    save_random_weights("weights.safetensors", seed=1)
    options = "--set", "backbone.weights=weights.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_mark_finished", replace_weights_after_first_use)
        project.run("features", *options)
    assert len(pool5_steps) == 1
    assert project.run_and_list_steps("features", *options) == pool5_steps
    expected = project.list_artifacts()
    project.run("features", *options, "--force")
    assert project.list_artifacts() == expected


@pytest.mark.usefixtures("narrow_fc_layers")
def test_frozen_convolutions_run_once_for_all_layers_and_classifiers(project):
    pool5_artifacts = project.list_artifacts("pool5")
    steps = project.run_and_list_steps("evaluate", *FINETUNE_OPTIONS)
    assert sorted(steps) == ["evaluate", "fc-test", "fc-train", "fc-truth", "finetune", "mirrored", "svm"]
    steps = project.run_and_list_steps("evaluate", *FINETUNE_OPTIONS, "svm.layer=fc6")
    assert sorted(steps) == ["evaluate", "fc-test", "fc-train", "fc-truth", "svm"]
    steps = project.run_and_list_steps("evaluate", *FINETUNE_OPTIONS, "svm.classifier=softmax")
    assert steps == ["svm", "evaluate"]
    assert project.list_artifacts("pool5") == pool5_artifacts


@pytest.mark.usefixtures("narrow_fc_layers")
def test_finetune_keep_reuses_the_network_and_its_features(project):
    options = "--set", "finetune.steps=2", "finetune.frozen=2"
    keep_options = *options, "finetune.keep=true"
    pool5_artifacts = project.list_artifacts("pool5")
    project.run("svm", *options)
    assert len(project.list_artifacts("pool5") - pool5_artifacts) == 2 * IMAGE_COUNTS["train"]

    shrink_first_box(project)
    assert project.get_status(*options)["finetune"] == ("stale", "labels changed")
    assert project.get_status(*keep_options)["finetune"] == ("fresh", "kept by finetune.keep")
    before = project.list_artifacts()
    project.run("svm", *keep_options)
    assert list_kinds(project.list_artifacts() - before) == ["pool5", "svm"]
    # A network that was trained on the evaluation images is never kept.
    assert project.get_status(*keep_options, "data.train=val", "data.test=train")["finetune"][0] == "stale"
