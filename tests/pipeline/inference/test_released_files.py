"""Model and settings files of earlier releases give the results that they gave then."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from experiments import REPOSITORY

from rcnn import Detector
from rcnn.config.loader import load_settings

FIXTURES = REPOSITORY / "tests" / "fixtures" / "release-0.1.0"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("preset", EXPECTED)
def test_model_file_gives_the_same_detections(preset):
    Path("model.rcnn").write_bytes(lzma.decompress((FIXTURES / f"{preset}.rcnn.xz").read_bytes()))
    expected = EXPECTED[preset]
    detections = Detector.load("model.rcnn", device="cpu")(FIXTURES / "scene.png", threshold=0)
    assert len(detections) == expected["count"]
    for box, label, score in zip(expected["boxes"], expected["labels"], expected["scores"], strict=True):
        is_match = (np.abs(detections.boxes - box).max(axis=1) < 0.05) & (detections.labels == label)
        assert detections.scores[is_match] == pytest.approx([score], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("preset", EXPECTED)
def test_settings_file_gives_the_same_settings(preset):
    Path("rcnn.toml").write_bytes((FIXTURES / f"{preset}.toml").read_bytes())
    expected = EXPECTED[preset]["settings"]
    loaded_preset, settings = load_settings()
    actual = json.loads(json.dumps(settings.select(*expected)))
    changed_defaults = {"detect.limit": None, "svm.background": preset == "classic"}
    assert loaded_preset.name == preset
    assert actual == expected | changed_defaults
