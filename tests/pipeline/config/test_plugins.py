"""Registering and loading plugins, and their parameters as settings."""

import sys
from pathlib import Path

import numpy as np
import pytest

import rcnn
from rcnn.config.loader import load_settings
from rcnn.config.plugins import load_installed_plugins

PLUGIN_SOURCE = """
import rcnn

@rcnn.register_proposals("Grid")
def propose(image, step=32, C=1, scale=0.5, sides=(8, 16), mode="a", flip=False, extra=None, function=max):
    return locals()
"""


@pytest.fixture
def plugin_path(tmp_path):
    path = tmp_path / "my stages.py"
    path.write_text(PLUGIN_SOURCE)
    return path


def load_proposal_method(**parameters):
    overrides = {f"proposals.grid.{name}": value for name, value in parameters.items()}
    return load_settings(overrides={"proposals.method": "GRID", **overrides})[1].proposals.method


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("step", "16", 16),
        ("step", np.int64(16), 16),
        ("C", "0.5", 0.5),
        ("scale", "2", 2.0),
        ("scale", np.float32(0.1), 0.1),
        ("sides", "[4, 8]", (4, 8)),
        ("sides", np.array([4, 8]), (4, 8)),
        ("mode", "12", "12"),
        ("mode", Path("a/b"), str(Path("a/b"))),
        ("flip", "True", True),
        ("extra", "3", 3),
        ("extra", "balanced", "balanced"),
        ("extra", "auto", None),
    ],
)
def test_keyword_parameters_are_settings(plugin_path, name, given, expected):
    rcnn.load_plugin(plugin_path)
    actual = load_proposal_method(**{name: given})("image")[name]
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("proposals.grid.step", "wide", "must be a number"),
        ("proposals.grid.flip", "2", "must be true or false"),
        ("proposals.grid.scale", "nan", "NaN"),
        ("proposals.grid.function", "min", "There is no setting"),
        ("proposals.step", "4", r"Did you mean proposals\.grid\.step\?"),
        ("proposals.other.step", "4", "If other is a plugin, load it with --plugin"),
        ("detect.nms_method", "grid", "one of: greedy, soft. Load a plugin with --plugin"),
    ],
)
def test_invalid_settings_name_the_cause(plugin_path, key, value, message):
    rcnn.load_plugin(plugin_path)
    with pytest.raises(rcnn.RcnnError, match=message):
        load_settings(overrides={key: value})


def test_settings_keep_their_function_when_the_name_is_registered_again():
    rcnn.register_proposals("grid")(lambda image: "first")
    first_method = load_proposal_method()
    rcnn.register_proposals("grid")(lambda image: "second")
    assert (first_method("image"), load_proposal_method()("image")) == ("first", "second")


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: rcnn.register_nms("greedy")(lambda boxes, scores: None), "is built in"),
        (lambda: rcnn.register_nms("mine")(lambda boxes: None), r"must take \(boxes, scores\)"),
        (lambda: rcnn.register_proposals("mine")(lambda image, step: None), "needs a default"),
        (lambda: rcnn.register_proposals(lambda image: None), "needs a name"),
        (lambda: rcnn.register_proposals("a.b"), "needs a name"),
    ],
)
def test_invalid_registration_is_rejected(register, message):
    with pytest.raises(rcnn.RcnnError, match=message):
        register()


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1\n1 / 0", r"ZeroDivisionError in .*broken\.py, line 2"), ("def (", "SyntaxError.*line 1")],
)
def test_failing_file_is_reported_with_its_line(source, message):
    Path("broken.py").write_text(source)
    with pytest.raises(rcnn.RcnnError, match=message):
        rcnn.load_plugin("broken.py")


@pytest.mark.parametrize(
    ("source", "message"), [("absent.py", "no plugin file"), ("absent", "No module named")]
)
def test_missing_plugin_is_reported(source, message):
    with pytest.raises(rcnn.RcnnError, match=message):
        rcnn.load_plugin(source)


def test_module_loads_by_name_from_the_working_directory():
    Path("my_module.py").write_text(PLUGIN_SOURCE)
    rcnn.load_plugin("my_module")
    assert load_proposal_method().parameters["step"] == 32


def test_file_imports_its_siblings_and_hides_no_other_module(tmp_path):
    (tmp_path / "sibling.py").write_text("STEP = 5")
    (tmp_path / "json.py").write_text("from sibling import STEP" + PLUGIN_SOURCE.replace("32", "STEP"))
    standard_module = sys.modules["json"]
    rcnn.load_plugin(tmp_path / "json.py")
    assert load_proposal_method().parameters["step"] == 5
    assert sys.modules["json"] is standard_module


def test_entry_point_loads_on_demand(tmp_path):
    (tmp_path / "installed_stages.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "installed_stages-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: installed-stages\nVersion: 1.0")
    (metadata_directory / "entry_points.txt").write_text("[rcnn.plugins]\nstages = installed_stages")
    sys.path.append(str(tmp_path))
    load_installed_plugins.cache_clear()
    load_settings(overrides={"svm.c": 1})
    assert "installed_stages" not in sys.modules
    assert load_proposal_method(step=7).parameters["step"] == 7
