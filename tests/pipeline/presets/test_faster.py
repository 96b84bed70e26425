"""The graphs of the presets `fast` and `faster`."""

import numpy as np
import pytest
from experiments import FOUR_STEP_OPTIONS, rcnn, train_and_evaluate_model
from PIL import Image

from rcnn import Detector
from rcnn.inference.model_file import read_model_file
from rcnn.stages.backbones.modules import SequentialBackbone
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings
from rcnn.store.hdf5 import read_arrays

TRAINING_STEPS = ["rpn", "finetune", "rpn2", "finetune2"]


def test_four_step_training_has_one_rerunnable_artifact_per_step(shared_project):
    def list_training_steps(command, *options):
        steps = shared_project.run_and_list_steps(command, *FOUR_STEP_OPTIONS, *options)
        return [step for step in steps if step in TRAINING_STEPS]

    assert [list_training_steps(step) for step in TRAINING_STEPS] == [[step] for step in TRAINING_STEPS]
    assert list_training_steps("rpn2", "--force") == ["rpn2"]
    assert list_training_steps("evaluate", "heads.width=32") == TRAINING_STEPS[1:]


def test_steps_3_and_4_share_the_backbone_of_step_2_and_detection_runs_it_once(shared_project, monkeypatch):
    train_and_evaluate_model(shared_project, *FOUR_STEP_OPTIONS)
    paths = {step: shared_project.run_json(step, *FOUR_STEP_OPTIONS)["artifact"] for step in TRAINING_STEPS}
    initial_weights = load_weights(BackboneSettings(weights="random"))
    parts = read_model_file(shared_project.model_path).parts
    step_2_weights = read_arrays(paths["finetune"], "backbone")
    assert set(step_2_weights) == {
        f"features.{index}.{name}" for index in (8, 10) for name in ("weight", "bias")
    }
    for key, array in parts["backbone"].items():
        assert np.array_equal(array, (initial_weights | step_2_weights)[key])
        assert np.array_equal(array, initial_weights[key]) == (key not in step_2_weights)
    for part, key, step in ("rpn", "window.weight", "rpn"), ("heads", "fc7.weight", "finetune"):
        assert np.array_equal(parts[part][key], read_arrays(paths[f"{step}2"], part)[key])
        assert not np.array_equal(parts[part][key], read_arrays(paths[step], part)[key])

    forward_inputs = []

    def record_forward(backbone, images, forward=SequentialBackbone.forward):
        forward_inputs.append(images)
        return forward(backbone, images)

    monkeypatch.setattr(SequentialBackbone, "forward", record_forward)
    Detector.load(shared_project.model_path)(shared_project.get_image_path("val000"))
    assert len(forward_inputs) == 1


def test_joint_training_handles_images_without_objects_or_thinner_than_an_anchor(shared_project):
    Image.new("RGB", (300, 3), "red").save(shared_project.get_image_path("train000"))
    for name in ("train000", "train001"):
        shared_project.get_annotation_path(name).write_text("<annotation></annotation>")
    shared_project.add_object("train000", "disc", (9, 1, 40, 3))
    # One epoch before the calibration step, so that every image is either trained or calibrated on.
    shared_project.train(*FOUR_STEP_OPTIONS, "finetune.steps=8", "rpn.training=joint")
    detector = Detector.load(shared_project.model_path)
    for width, height in (300, 3), (1, 1):
        boxes = detector(np.zeros((height, width, 3), np.uint8), threshold=0).boxes
        assert len(boxes)
        assert (boxes[:, 2:] <= (width, height)).all()


@pytest.mark.usefixtures("narrow_fc_layers")
@pytest.mark.usefixtures("narrow_fc_layers")
def test_classic_stores_the_rpn_backbone_beside_its_finetuned_network(untrained_project):
    options = "--set", "proposals.method=rpn", "proposals.limit=20", "features.size=128"
    options += "rpn.width=32", "rpn.steps=3", "finetune.steps=3", "finetune.frozen=4"
    train_and_evaluate_model(untrained_project, *options)
    parts = read_model_file(untrained_project.model_path).parts
    assert not np.array_equal(parts["network"]["features.10.weight"], parts["backbone"]["features.10.weight"])


def test_settings_that_contradict_the_preset_are_rejected(shared_project):
    for preset, setting in ("fast", "proposals.method=rpn"), ("faster", "finetune.steps=0"):
        assert setting in shared_project.run("train", "--preset", preset, "--set", setting, ok=False).stderr
    options = "--model", shared_project.model_path, "--set", "proposals.method=rpn"
    stderr = rcnn("detect", shared_project.get_image_path("val000"), *options, ok=False).stderr
    assert "trained without an RPN" in stderr
