"""The preset `classic`, on unusual datasets and with other backbones."""

import itertools
import json
import re

import pytest
from experiments import FINETUNE_OPTIONS, MIN_TRAINED_MAP, rcnn, train_and_evaluate_model
from PIL import Image

from rcnn.inference.model_file import read_model_file
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings


def test_classic_trains_one_class_with_special_characters(project):
    name = "猫 / tabby [b]$(cat)"
    for path in project.list_annotation_paths():
        path.write_text(re.sub(r"(?<=<name>).*?(?=</name>)", name, path.read_text()), "utf-8")
    metrics = project.train()
    assert list(metrics["classes"]) == [name]
    assert metrics["map_voc07"] > MIN_TRAINED_MAP
    result = rcnn("detect", project.get_image_path("val000"), "--model", project.model_path, "-o", "out.jpg")
    assert name in result.stdout


def test_classic_trains_200_classes(project):
    positions = itertools.islice(itertools.product(range(16), range(13)), 197)
    for label, (image_index, column) in enumerate(positions):
        box = 1 + 16 * column, 130, 16 + 16 * column, 159
        project.add_object(f"train{image_index:03}", f"class {label}", box)
    metrics = project.train()
    assert len(metrics["classes"]) == 200
    assert metrics["classes"]["class 7"]["ap_voc07"] is None
    assert metrics["map_voc07"] > MIN_TRAINED_MAP


def test_classic_trains_classes_with_zero_or_one_example(project):
    project.add_object("val000", "unseen", (1, 1, 40, 40))
    project.add_object("train000", "rare", (1, 1, 40, 40))
    result = project.run("train", "--json")
    classes = json.loads(result.stdout)["classes"]
    assert "no training example, never detected: unseen" in result.stderr
    assert (classes["unseen"]["ap_voc07"], classes["unseen"]["detections"]) == (0, 0)
    assert classes["rare"]["ap_voc07"] is None
    assert classes["rare"]["detections"] > 0


@pytest.mark.usefixtures("narrow_fc_layers")
def test_classic_trains_with_empty_thin_and_one_pixel_images(project):
    for name, size in {"train000": (224, 160), "train001": (1, 1), "val000": (900, 3)}.items():
        Image.new("RGB", size, "gray").save(project.get_image_path(name))
        project.get_annotation_path(name).write_text("<annotation></annotation>")
    assert project.run_json("evaluate")["map_voc07"] > MIN_TRAINED_MAP
    assert project.run_json("finetune", *FINETUNE_OPTIONS)["steps"] == 2


def test_classic_trains_with_large_images_in_their_original_pixels(untrained_project):
    scale = 11
    for path in (untrained_project.data_directory / "JPEGImages").glob("*00[0-2].jpg"):
        with Image.open(path) as image:
            image.resize((image.width * scale, image.height * scale)).save(path)
        annotation_path = untrained_project.get_annotation_path(path.stem)
        text = re.sub(r">(\d+)<", lambda number: f">{int(number[1]) * scale}<", annotation_path.read_text())
        annotation_path.write_text(text)
    assert (
        untrained_project.run_json("evaluate", "--set", "proposals.size=224")["map_voc07"] > MIN_TRAINED_MAP
    )


@pytest.mark.parametrize(
    ("settings", "expected_finetuned_layers"),
    [
        (("backbone.name=test_vit",), set()),
        (("backbone.name=test_resnet", "finetune.steps=2", "finetune.frozen=3"), {"layer3", "layer4"}),
    ],
)
def test_classic_encodes_crops_with_any_backbone(untrained_project, settings, expected_finetuned_layers):
    options = "--set", "proposals.limit=20", "warp.size=64", "warp.context=4", *settings
    assert train_and_evaluate_model(untrained_project, *options) > 0.2
    model_file = read_model_file(untrained_project.model_path)
    initial_weights = load_weights(BackboneSettings(model_file.settings.backbone.name, "random"))
    changed_keys = [
        key for key, array in initial_weights.items() if (model_file.parts["network"][key] != array).any()
    ]
    assert {key.split(".")[0] for key in changed_keys} == expected_finetuned_layers
