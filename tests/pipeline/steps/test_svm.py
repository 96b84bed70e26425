"""The settings `svm.solver`, `svm.background` and `svm.mirror`, through the command line."""

import h5py
import numpy as np
import pytest
from experiments import FINETUNE_OPTIONS, MIN_TRAINED_MAP
from PIL import Image

from rcnn.inference.model_file import read_model_file
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from rcnn.stages.features import FeatureExtractor

MIRROR_OPTIONS = ("--set", "svm.mirror=true")


def read_svm_weights(project, *options):
    with h5py.File(project.run_json("svm", *options)["artifact"]) as file:
        return file["classifier/weights"][()]


def test_liblinear_solver_gives_about_the_same_svms_and_map(project):
    options = "--set", "svm.solver=liblinear"
    assert project.run_and_list_steps("evaluate", *options) == ["svm", "evaluate"]
    actual_map = project.run_json("evaluate", *options)["map_voc07"]
    assert actual_map > MIN_TRAINED_MAP
    assert actual_map == pytest.approx(project.run_json("evaluate")["map_voc07"], abs=0.02)
    expected = read_svm_weights(project)
    assert (
        0 < np.linalg.norm(read_svm_weights(project, *options) - expected) < 0.05 * np.linalg.norm(expected)
    )


def test_classic_stores_a_background_svm_by_default_at_the_same_map(project):
    expected_map = project.train()["map_voc07"]
    classifier = read_model_file(project.model_path).parts["classifier"]
    assert classifier["background_weights"].shape == (1, classifier["weights"].shape[1])
    assert classifier["background_weights"].any()

    assert project.train("--set", "svm.background=false")["map_voc07"] == pytest.approx(expected_map)
    assert "background_weights" not in read_model_file(project.model_path).parts["classifier"]


@pytest.mark.usefixtures("narrow_fc_layers")
def test_mirror_encodes_only_ground_truth_boxes_and_changes_only_the_svms(project):
    assert project.run_and_list_steps("evaluate", *MIRROR_OPTIONS) == [
        "pool5-mirrored-truth",
        "svm",
        "evaluate",
    ]
    assert project.run_json("evaluate", *MIRROR_OPTIONS)["map_voc07"] > MIN_TRAINED_MAP
    assert not np.allclose(read_svm_weights(project), read_svm_weights(project, *MIRROR_OPTIONS), rtol=0.1)
    assert "fc-mirrored-truth" in project.run_and_list_steps("svm", *FINETUNE_OPTIONS, *MIRROR_OPTIONS)


def test_mirrored_features_equal_those_of_the_flipped_image(project):
    paths = project.run_json("features", *MIRROR_OPTIONS)["photos"]["JPEGImages/train003.jpg"]
    with h5py.File(paths["pool5-mirrored-truth"]) as file:
        boxes, codes, scale = (file[name][()] for name in ("boxes", "pool5", "scale"))
    image = Image.open(project.get_image_path("train003"))
    flipped_boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.width, 0, image.width, 0]
    backbone = BackboneSettings(weights="random", engine="plain")
    extractor = FeatureExtractor(load_weights(backbone), backbone)
    expected = extractor.extract_pool5(np.array(image)[:, ::-1], flipped_boxes, WarpSettings(99, 7))
    assert np.abs(codes - expected.read_rows(slice(None)) / scale[:, None]).max() < 0.51
