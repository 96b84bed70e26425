import re
from pathlib import Path

import pytest
from experiments import REPOSITORY

from rcnn.config.loader import format_project_file, load_settings, split_assignments
from rcnn.config.presets import get_preset
from rcnn.config.schema import FIELDS, Settings
from rcnn.stages.common.errors import RcnnError


def parse_options(*assignments, config=None):
    """Return the settings of `--config CONFIG --set ASSIGNMENTS`."""
    return load_settings(config=config, overrides=dict(split_assignments(assignments)))[1]


def test_options_override_the_config_which_overrides_the_project_file():
    Path("rcnn.toml").write_text("[svm]\nc = 1\nlayer = 'fc6'\n[detect]\nnms = 0.1")
    Path("other.toml").write_text("[svm]\nc = 2\n[detect]\nnms = 0.2")
    settings = parse_options("svm.c=3", config="other.toml")
    assert (settings.svm.layer, settings.detect.nms, settings.svm.c) == ("fc6", 0.2, 3.0)


def test_paths_are_relative_to_their_settings_file():
    Path("runs").mkdir()
    Path("runs/a.toml").write_text("data.path = 'images'\nbackbone.weights = 'Random'")
    settings = parse_options(config="runs/a.toml")
    assert Path(settings.data.path) == Path("runs/images")
    assert settings.backbone.weights == "random"


def test_one_argument_may_hold_several_assignments_and_a_path_with_spaces():
    settings = parse_options("backbone.weights=my files/a b.pth  svm.c=2 proposals.scales=[50, 150]")
    assert settings.backbone.weights == "my files/a b.pth"
    assert (settings.svm.c, settings.proposals.scales) == (2, (50, 150))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("svm.cc=1", "Did you mean svm.c"),
        ("ridge=1", "Did you mean regress.ridge"),
        ("svm.c=0,01", "decimals with a point"),
        ("svm.c=nan", "must be a number"),
        ("svm.c=0", "above 0"),
        ("proposals.limit=1.5", "must be an integer"),
        ("svm.layer=fc8", "pool5, fc6, fc7"),
        ("svm.background=maybe", "true or false"),
        ("svm.c", "KEY=VALUE"),
        ("svm.classifier=softmax finetune.steps=0", "finetune.steps above 0"),
    ],
)
def test_invalid_setting_error_names_the_remedy(assignment, message):
    with pytest.raises(RcnnError, match=message):
        parse_options(assignment)


def test_settings_file_may_have_a_bom_crlf_and_uppercase():
    Path("a.toml").write_bytes('\ufeff\r\n[SVM]\r\n\r\n C = 0.5 \r\nLayer = "FC6"\r\n'.encode())
    assert parse_options(config="a.toml") == parse_options("svm.c=0.5", "svm.layer=fc6")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[svm]\nc = 0,5", "line 2"),
        ("[svm]".encode("utf-16"), "UTF-8"),
        (b"[svm]\nc = 1\nC = 2", "svm.c is set twice"),
        (b"svm.c = true", "must be a number"),
        (b"a = " + b"[" * 50_000, "nested too deeply"),
        (b"#" * 200_000, "too large"),
        (b'data.path = "C:\\temp\\new"', "single quotes"),
    ],
    ids=["decimal comma", "UTF-16", "duplicate", "wrong type", "deep", "large", "backslash"],
)
def test_invalid_file_error_names_the_file_and_the_cause(content, message):
    Path("a.toml").write_bytes(content)
    with pytest.raises(RcnnError, match=f"a.toml.*{message}"):
        parse_options(config="a.toml")


def test_project_file_comments_show_the_defaults():
    template = format_project_file(get_preset("classic"), {})
    Path("a.toml").write_text(re.sub(r"^# (\w+ =)", r"\1", template, flags=re.MULTILINE))
    assert parse_options(config="a.toml") == Settings()


def test_manual_lists_every_setting():
    manual = (REPOSITORY / "docs" / "settings.md").read_text("utf-8").partition("## All settings")[2]
    assert re.findall(r"^\| `(\w+\.\w+)` \|", manual, re.MULTILINE) == list(FIELDS)
