"""Every preset that trains a head or an RPN learns to detect the generated shapes."""

import pytest
from experiments import SHARED_CONFIG, Project, train_and_evaluate_model

MIN_MAP = 0.6
# With fewer validation images, the mAP varies by more between seeds than its margin over `MIN_MAP`.
IMAGE_COUNTS = {"train": 64, "val": 20}
# In so few steps nothing overfits, and dropout only slows the training.
HEAD_SETTINGS = "finetune.rate=0.0003", "finetune.dropout=0", "pool.channels=64", "heads.width=128"
RPN_SETTINGS = "rpn.rate=0.0003", "rpn.steps=200", "rpn.width=32", "rpn.training_limit=100"


def create_options(preset, *settings):
    return "--preset", preset, "--jobs", 1, "--set", *settings


@pytest.fixture(scope="module")
def large_project(tmp_path_factory):
    """A project with stored feature maps. The tests share its cache."""
    project = Project.create(tmp_path_factory.mktemp("large"), SHARED_CONFIG, image_counts=IMAGE_COUNTS)
    project.run("features")
    return project


@pytest.mark.parametrize(
    "options",
    [
        create_options("fast", *HEAD_SETTINGS, "finetune.steps=200"),
        create_options("faster", *HEAD_SETTINGS, *RPN_SETTINGS, "finetune.steps=300"),
        create_options("faster", *HEAD_SETTINGS, *RPN_SETTINGS, "finetune.steps=300", "rpn.training=joint"),
    ],
    ids=["fast", "faster alternating", "faster joint"],
)
def test_head_learns_from_the_stored_feature_maps(large_project, options):
    map_artifacts = large_project.list_artifacts("map")
    assert train_and_evaluate_model(large_project, *options) > MIN_MAP
    assert large_project.list_artifacts("map") == map_artifacts
    assert large_project.list_outdated_stages(*options) == []


def test_four_step_training_learns(large_project):
    settings = "finetune.frozen=4", "finetune.steps=250", "heads.photos=1", "rpn.steps=100"
    options = create_options("faster", *HEAD_SETTINGS, *RPN_SETTINGS, *settings)
    assert train_and_evaluate_model(large_project, *options) > MIN_MAP
    assert large_project.get_status(*options)["finetune2"] == ("fresh", "up to date")


def test_shared_learns_from_rpn_proposals(large_project):
    options = create_options("shared", *RPN_SETTINGS, "proposals.method=rpn")
    assert train_and_evaluate_model(large_project, *options) > MIN_MAP
    assert large_project.run_json("proposals", *options)["test"]["recall"] >= 0.9


def test_classic_learns_from_rpn_proposals(large_project):
    settings = "proposals.method=rpn", "proposals.limit=20", "warp.size=99", "warp.context=7"
    settings += "finetune.steps=0", "svm.layer=pool5", "svm.c=0.01"
    assert (
        train_and_evaluate_model(large_project, *create_options("classic", *RPN_SETTINGS, *settings))
        > MIN_MAP
    )
