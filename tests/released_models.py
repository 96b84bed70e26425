"""The small model files of release 0.1.0, an image for them, and plugins that need no training."""

import lzma
from pathlib import Path

import pytest

from rcnn import load_plugin

FIXTURES = Path(__file__).parent / "fixtures" / "release-0.1.0"
SCENE_PATH = FIXTURES / "scene.png"
PRESETS = ("classic", "shared", "fast", "faster")
PLUGIN_SOURCE = """
import numpy as np
import rcnn

@rcnn.register_proposals("columns")
def propose_columns(image, count=4):
    height, width = image.shape[:2]
    if not image.any():
        raise ValueError("the image is black")
    return [[width * index / count, 0, width * (index + 1) / count, height] for index in range(count)]

@rcnn.register_nms("first")
def keep_first(boxes, scores, score=0.75):
    return np.array([0]), np.array([score])
"""


def extract_model(preset, directory="."):
    """Decompress a preset's model file into `directory`, and return its path."""
    path = Path(directory, f"{preset}.rcnn")
    path.write_bytes(lzma.decompress((FIXTURES / f"{preset}.rcnn.xz").read_bytes()))
    return path


@pytest.fixture
def detection_plugin_path(tmp_path):
    """The file of `PLUGIN_SOURCE`, whose plugins are registered during one test."""
    path = tmp_path / "detector_plugins.py"
    path.write_text(PLUGIN_SOURCE)
    load_plugin(path)
    return path
