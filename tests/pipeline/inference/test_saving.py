"""`Detector.save`."""

from pathlib import Path

import numpy as np
import pytest
from released_models import PRESETS, SCENE_PATH, extract_model

from rcnn import Detector, RcnnError
from rcnn.inference.model_file import read_model_file


@pytest.mark.parametrize("preset", PRESETS)
def test_version_1_file_is_saved_with_adjusted_settings(preset):
    model_path = extract_model(preset)
    detector = Detector.load(model_path, "cpu", settings={"proposals.limit": np.int64(2)})
    model_path.unlink()
    detector.save("new/saved.rcnn")
    detections = Detector.load("new/saved.rcnn", "cpu")(SCENE_PATH, threshold=0)
    assert 0 < len(detections) <= 2 * len(detector.classes)
    assert detections == detector(SCENE_PATH, threshold=0)


def test_saving_twice_keeps_the_backup_of_the_previous_model():
    path = extract_model("classic")
    original_content = path.read_bytes()
    detector = Detector.load(path, "cpu", settings={"detect.nms": 0.5})
    detector.save(path)
    detector.save(path)
    assert Path("classic.previous.rcnn").read_bytes() == original_content
    # Otherwise `rcnn train` would report the adjusted file as up to date.
    assert read_model_file(path).made_from != read_model_file(Path("classic.previous.rcnn")).made_from


def test_save_replaces_nothing_but_a_model():
    detector = Detector.load(extract_model("classic"), "cpu")
    Path("notes.txt").write_text("notes")
    Path("link.rcnn").symlink_to("classic.rcnn")
    for path, message in {
        "notes.txt": "not a model",
        "link.rcnn": "symbolic link",
        ".": "regular file",
    }.items():
        with pytest.raises(RcnnError, match=message):
            detector.save(path)
    assert Path("notes.txt").read_text() == "notes"
