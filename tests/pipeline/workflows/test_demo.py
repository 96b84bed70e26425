"""`rcnn demo`."""

import re
from pathlib import Path

from experiments import REPOSITORY, rcnn
from PIL import Image


def test_demo_runs_every_stage_and_draws_detections(monkeypatch, narrow_fc_layers):
    """With fewer scenes and steps than `make demo`, which CI runs in full."""
    monkeypatch.setattr("rcnn.workflows.demo.IMAGE_COUNTS", {"train": 40, "val": 12})
    Path("rcnn.toml").write_text("svm.layer = 'pool5'")
    Path("rcnn-demo").mkdir()
    config = (REPOSITORY / "pipeline" / "config" / "demo" / "demo.toml").read_text()
    config = re.sub(r"steps = \d+", "steps = 5", config).replace("limit = 100", "limit = 60")
    Path("rcnn-demo/demo.toml").write_text(config + "[warp]\nsize = 99\ncontext = 7")
    result = rcnn("demo", "--device", "cpu")
    lines = result.stdout.splitlines()
    assert "finetune: done" in result.stderr
    assert float(re.fullmatch(r"mAP (\d\.\d{3})", lines[-1])[1]) > 0.8
    assert re.match(r"Evaluated on \d+ objects in 12 images", lines[-2])
    assert Image.open("rcnn-demo/detections.png").size == (4 * 228, 3 * 164)
    Path("rcnn.toml").unlink()
    suggested_command = next(line for line in lines if line.startswith("  rcnn "))
    assert "svm: done" in rcnn(*suggested_command.split()[1:]).stderr


def test_demo_does_not_modify_an_unrelated_directory():
    Path("rcnn-demo").mkdir()
    Path("rcnn-demo/notes.txt").touch()
    assert "not the demo's directory" in rcnn("demo", ok=False).stderr
    assert [path.name for path in Path("rcnn-demo").iterdir()] == ["notes.txt"]
