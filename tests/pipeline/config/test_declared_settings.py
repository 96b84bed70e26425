"""A step can read only the settings that are in its cache key."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from rcnn.config.declared_settings import UndeclaredSettingError, restrict_settings
from rcnn.config.schema import Settings
from rcnn.steps.regress import RegressStep

OPERATIONS = [
    bool,
    str,
    float,
    range,
    np.float32,
    lambda value: value == 1,
    lambda value: 2 * value,
    lambda value: np.ones(2) < value,
    "{}".format,
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_undeclared_setting_raises_on_any_use(operation):
    settings = pickle.loads(pickle.dumps(restrict_settings(Settings(), {"finetune.rate"}, "rpn")))
    finetune = replace(settings.finetune, steps=3)
    assert (finetune.rate, finetune.steps) == (0.001, 3)
    with pytest.raises(UndeclaredSettingError, match="rpn uses finetune.weight_decay"):
        operation(finetune.weight_decay)


def test_step_receives_only_its_declared_settings(project, monkeypatch):
    monkeypatch.setattr(RegressStep, "run", lambda _, context: bytes(context.settings.detect.limit))
    with pytest.raises(UndeclaredSettingError, match="regress uses detect.limit"):
        project.run("regress", "--force")
