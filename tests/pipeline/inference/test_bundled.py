"""The bundled model, with its published backbone, on real images."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from experiments import compute_iou, rcnn
from shared_data import DATA, needs_shared

from rcnn import Detector, RcnnError
from rcnn.datasets.loader import load_dataset
from rcnn.inference.bundled import BUNDLED_MODEL_PATH
from rcnn.inference.model_file import read_model_file
from rcnn.stages.backbones.published import fetch_published_weights
from rcnn.stages.backbones.spec import DINOV2


@pytest.fixture(scope="module")
def cat_sample():
    """An image of one cat from `val`, which the model was not trained on."""
    try:
        fetch_published_weights(DINOV2)
    except RcnnError as error:
        pytest.skip(str(error))
    return next(
        sample
        for sample in load_dataset(DATA / "voc2007").samples
        if "val" in sample.splits and [annotation.label for annotation in sample.objects] == ["cat"]
    )


def test_bundled_model_holds_only_the_heads():
    model_file = read_model_file(BUNDLED_MODEL_PATH)
    assert BUNDLED_MODEL_PATH.stat().st_size < 3_000_000
    assert len(model_file.classes) == 20
    assert set(model_file.parts) == {"basis", "classifier", "regressor"}
    assert model_file.backbone_sha256 in BUNDLED_MODEL_PATH.with_name("README.md").read_text()


@needs_shared
def test_detect_works_offline_without_a_model_file_or_torch(cat_sample, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = "import sys; sys.modules['torch'] = None; from rcnn.cli.main import main; main()"
    command = [sys.executable, "-c", script, "detect", cat_sample.path, "--json", "--device", "cpu"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    record = json.loads(process.stdout)
    assert record["model"] == "voc"
    assert "Model voc (bundled" in process.stderr
    best = record["detections"][0]
    assert best["label"] == "cat"
    assert compute_iou([best["box"]], [cat_sample.objects[0].box]) > 0.5


@needs_shared
def test_fast_engine_detects_as_timm_does(cat_sample):
    actual, expected = (
        Detector.load("voc", "cpu", settings={"backbone.engine": engine})(cat_sample.path)
        for engine in ("fast", "plain")
    )
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.005)


def test_model_in_the_working_directory_takes_precedence(trained_project):
    image_path = trained_project.get_image_path("val000")
    for name in "model.rcnn", "voc":
        shutil.copy(trained_project.model_path, name)
    assert "Model model.rcnn (3 classes" in rcnn("detect", image_path).stderr
    assert "Model ./voc (3 classes" in rcnn("detect", image_path, "--model", "./voc").stderr
    assert len(Detector.load(Path("voc")).classes) == 3
