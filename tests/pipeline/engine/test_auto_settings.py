import pytest

from rcnn.config.schema import Settings
from rcnn.datasets.types import LabeledObject, Sample
from rcnn.engine.auto_settings import resolve_auto_settings
from rcnn.inference.model_file import read_model_file


def create_sample(*, side=200, object_count=1):
    objects = (LabeledObject("disc", (0, 0, side, side)),) * object_count
    return Sample("a.jpg", None, 1008, 700, (), objects, 1)


@pytest.mark.parametrize(("side", "expected"), [(200, 504), (50, 756), (30, 1008)])
def test_auto_feature_size_grows_for_small_objects(side, expected):
    samples = [create_sample(side=side)]
    assert resolve_auto_settings(Settings(), samples).features.size == expected
    explicit_settings = Settings().with_overrides({"features.size": 300})
    assert resolve_auto_settings(explicit_settings, samples).features.size == 300


@pytest.mark.parametrize(("object_count", "expected"), [(0, 300), (50, 300), (51, 600), (252, 1800)])
def test_auto_proposal_limit_follows_the_most_crowded_image(object_count, expected):
    samples = [create_sample(), create_sample(object_count=object_count)]
    auto_settings = Settings().with_overrides({"proposals.limit": None})
    assert resolve_auto_settings(auto_settings, samples).proposals.limit == expected
    assert resolve_auto_settings(Settings(), samples).proposals.limit == 2000


def test_auto_proposal_limit_reaches_the_proposals_and_the_model(shared_project):
    options = "--preset", "faster", "--set", "proposals.limit=auto", "rpn.nms=0.95", "rpn.training_limit=20"
    options += "rpn.steps=1", "rpn.width=8", "finetune.steps=1", "heads.width=8"
    assert shared_project.run_json("proposals", *options)["test"]["boxes"] == 300
    for index in range(60):
        shared_project.add_object("train000", "disc", (1 + 3 * index, 1, 40 + 3 * index, 40))
    shared_project.train(*options)
    assert shared_project.run_json("proposals", *options)["test"]["boxes"] == 600
    assert read_model_file(shared_project.model_path).settings.proposals.limit == 600
