"""A model with a valid checksum but unusable arrays is rejected with the name of the array."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from experiments import rcnn

from rcnn.config.presets import get_preset
from rcnn.inference.bundled import BUNDLED_MODEL_PATH
from rcnn.inference.model_file import read_model_file, write_model_file
from rcnn.inference.model_validation import validate_model_parts
from rcnn.stages.backbones.spec import DINOV2
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings


def validate_model(model_file):
    validate_model_parts(model_file, encoder=get_preset(model_file.preset).encoder)


def replace_array(model_file, part, name, array):
    """Return a copy with this array, or without it if `array` is None."""
    arrays = {
        key: value for key, value in (model_file.parts[part] | {name: array}).items() if value is not None
    }
    return replace(model_file, parts=model_file.parts | {part: arrays})


def detect_with_invalid_model(project, model_file):
    """Return the standard error of `rcnn detect`, which must fail."""
    write_model_file(Path("invalid.rcnn"), model_file)
    return rcnn("detect", project.get_image_path("val000"), "--model", "invalid.rcnn", ok=False).stderr


@pytest.mark.parametrize(
    ("fixture_name", "parts"),
    [
        ("trained_project", ["classifier", "regressor", "network"]),
        ("trained_shared_project", ["classifier", "regressor", "basis"]),
        ("trained_faster_project", ["classifier", "regressor", "heads", "rpn"]),
    ],
)
def test_every_array_is_validated(request, fixture_name, parts):
    model_file = read_model_file(request.getfixturevalue(fixture_name).model_path)
    validate_model(model_file)
    for part in parts:
        for name, array in model_file.parts[part].items():
            invalid_arrays = [None, array[..., None], array.astype(np.int8)]
            invalid_arrays += [np.delete(array, 0, axis) for axis in range(array.ndim)]
            if array.dtype.kind == "f":
                invalid_arrays += [np.full_like(array, np.nan), np.full_like(array, np.inf)]
            for invalid_array in invalid_arrays:
                with pytest.raises(ValueError, match=r"\w+/\S+ (has|is missing)"):
                    validate_model(replace_array(model_file, part, name, invalid_array))


@pytest.mark.parametrize("name", [DINOV2, "timm/vit_small_patch14_reg4_dinov2"])
def test_expected_dinov2_shapes_match_timm(name):
    model_file = read_model_file(BUNDLED_MODEL_PATH)
    model_file = replace(
        model_file,
        settings=model_file.settings.with_overrides({"backbone.name": name}),
        parts=model_file.parts | {"backbone": load_weights(BackboneSettings(name, "random"))},
        backbone_sha256="",
    )
    validate_model(model_file)
    for key, array in list(model_file.parts["backbone"].items())[:20]:
        with pytest.raises(ValueError, match=f"backbone/{key} has the shape"):
            validate_model(replace_array(model_file, "backbone", key, array[..., 1:]))


def test_read_model_file_rejects_a_misshapen_convolution(trained_project):
    model_file = read_model_file(trained_project.model_path)
    model_file = replace_array(model_file, "network", "features.0.bias", np.zeros(3, np.float32))
    write_model_file(Path("invalid.rcnn"), model_file)
    with pytest.raises(RcnnError, match="features.0.bias has the shape"):
        read_model_file(Path("invalid.rcnn"))


@pytest.mark.parametrize(
    ("part", "name", "value", "expected"),
    [
        ("classifier", "bias", np.nan, "classifier/bias has NaN or infinite values"),
        ("basis", "mean", 0, "basis/mean has the shape (3,), expected (256,)"),
        ("backbone", "features.0.bias", 0, "backbone/features.0.bias has the shape (3,), expected (64,)"),
    ],
)
def test_detect_reports_an_invalid_array_without_a_traceback(
    trained_shared_project, part, name, value, expected
):
    model_file = read_model_file(trained_shared_project.model_path)
    model_file = replace_array(model_file, part, name, np.full(3, value, np.float32))
    assert expected in detect_with_invalid_model(trained_shared_project, model_file)


def test_detect_reports_a_timm_backbone_with_another_channel_count(trained_shared_project):
    backbone = BackboneSettings("timm/test_resnet", "random")
    model_file = read_model_file(trained_shared_project.model_path)
    model_file = replace(
        model_file,
        settings=model_file.settings.with_overrides({"backbone.name": backbone.name}),
        parts=model_file.parts | {"backbone": load_weights(backbone)},
    )
    stderr = detect_with_invalid_model(trained_shared_project, model_file)
    assert "it takes 256 channels, but its backbone gives" in stderr
