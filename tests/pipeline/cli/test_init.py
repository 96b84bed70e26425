"""`rcnn init`."""

import re
from pathlib import Path

import pytest
from experiments import rcnn

from rcnn.config.loader import load_settings
from rcnn.config.presets import PRESETS


def test_init_defines_the_experiment_and_replaces_nothing(untrained_project):
    data = untrained_project.data_directory.rename(untrained_project.directory / 'my "données" \\ 1')
    rcnn("init", "--data", data, "--set", "svm.c=0.5", "proposals.limit=5")
    _, expected = load_settings(
        data=data, overrides={"svm.c": 0.5, "proposals.limit": 5}, use_project_file=False
    )
    assert load_settings()[1] == expected
    assert "5 proposals each" in rcnn("proposals").stdout
    assert "left as it is" in rcnn("init", "--data", data, ok=False).stderr


@pytest.mark.parametrize("preset_name", list(PRESETS))
def test_init_comments_show_the_defaults_of_the_preset(preset_name, trained_project):
    rcnn("init", "--data", trained_project.data_directory, "--preset", preset_name)
    _, expected = load_settings()
    text = Path("rcnn.toml").read_text()
    assert ("[svm]" in text) == (preset_name in ("classic", "shared"))
    Path("rcnn.toml").write_text(re.sub(r"^# (\w+ =)", r"\1", text, flags=re.MULTILINE))
    preset, settings = load_settings()
    assert (preset.name, settings) == (preset_name, expected)
