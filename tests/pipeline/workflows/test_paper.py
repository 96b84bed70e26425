"""`rcnn paper`, against a local server."""

import json
from pathlib import Path

import numpy as np
import pytest
from dataset_fixtures import serve
from experiments import rcnn

from rcnn.datasets.synthetic import write_scenes
from rcnn.inference.model_file import read_model_file
from rcnn.reporting.published import PUBLISHED_RESULTS

pytest_plugins = ["dataset_fixtures"]


def test_paper_downloads_trains_and_compares_with_the_published_result(server, monkeypatch, tmp_path):
    for key, image_counts in ("2007", {"trainval": 10}), ("2007-test", {"unused": 0, "test": 4}):
        write_scenes(tmp_path / key, image_counts)
        for path in (tmp_path / key).rglob("*.xml"):
            path.write_text(path.read_text().replace("disc", "cat"))
        serve(server, monkeypatch, key, tmp_path / key)
    Path("rcnn.toml").write_text("preset = 'shared'")
    options = "--device", "cpu", "--set", "backbone.weights=random", "finetune.steps=2", "proposals.limit=30"
    options += "warp.size=63", "warp.context=4", "finetune.positives=4", "finetune.background=4"
    first_run = rcnn("paper", *options)
    assert "training on trainval (10 images), evaluating on test (4)" in first_run.stderr
    assert read_model_file(Path("paper.rcnn")).settings.svm.layer == "fc7"

    server.fetched.clear()
    second_run = rcnn("paper", "--json", *options)
    metrics = json.loads(second_run.stdout)
    assert "Up to date" in second_run.stderr
    assert not server.fetched
    lines = [line.replace("|", "").split() for line in first_run.stdout.splitlines() if line]
    rows = {name: values for name, *values in lines}
    assert rows["(mAP)"][:2] == [f"{100 * metrics['map_voc07']:.1f}", "58.5"]
    assert rows["cat"][1::2] == ["67.6", "60.7"]
    assert rows["square"][1::2] == ["-", "-"]
    assert "finetune.steps is 2" in metrics["differences"]
    assert "not 5,011 and 4,952" in first_run.stdout


@pytest.mark.parametrize("options", [("--config", "other.toml"), ("--preset", "fast"), ("--set", "svm.cc=1")])
def test_paper_rejects_invalid_options_before_the_download(server, options):
    rcnn("paper", *options, ok=False)
    assert not server.fetched


def test_published_class_aps_average_to_the_published_map():
    published = PUBLISHED_RESULTS["paper"]
    means = np.mean(list(published.classes.values()), axis=0)
    assert means == pytest.approx([published.map, published.map_without_regression], abs=0.06)
