"""Every preset end to end on a GPU, and its model on the CPU."""

import numpy as np
import pytest
from any_gpu import on_any_gpu
from experiments import FINETUNE_OPTIONS

from rcnn import Detector

HEAD_OPTIONS = (
    "--set",
    "heads.width=32",
    "rpn.width=16",
    "finetune.steps=3",
    "rpn.steps=3",
    "features.size=96",
)
CROP_SETTINGS = "proposals.limit=6", "warp.size=63", "warp.context=4"
OPTIONS_BY_PRESET = {
    "classic": (*FINETUNE_OPTIONS, "finetune.frozen=4", *CROP_SETTINGS),
    "shared": ("--set", "features.size=96"),
    "fast": HEAD_OPTIONS,
    "faster": (*HEAD_OPTIONS, "finetune.frozen=4", "proposals.limit=20"),
}


@on_any_gpu
@pytest.mark.parametrize("preset", OPTIONS_BY_PRESET)
@pytest.mark.usefixtures("narrow_fc_layers")
def test_model_trained_on_a_gpu_detects_the_same_on_the_cpu(shared_project, monkeypatch, device, preset):
    if device != "cuda":
        for module in ("engine.hardware", "engine.executor", "inference.multiprocess"):
            monkeypatch.setattr(f"rcnn.{module}.resolve_device", lambda name: name.replace("cuda", device))
    options = (
        "-o",
        shared_project.model_path,
        "--device",
        "cuda",
        "--preset",
        preset,
        *OPTIONS_BY_PRESET[preset],
    )
    assert "evaluate" in shared_project.run_and_list_steps("train", *options)

    # The boxes are disjoint, so that a near tie cannot change what NMS keeps.
    proposals = [[x, y, x + 40, y + 40] for x in (0, 90, 180) for y in (0, 110)]
    image_path = shared_project.get_image_path("val000")
    actual, expected = (
        Detector.load(shared_project.model_path, name)(image_path, proposals, threshold=0)
        for name in ("cuda", "cpu")
    )
    assert len(actual) == len(expected) > 0
    for box, label, score in zip(actual.boxes, actual.labels, actual.scores, strict=True):
        is_match = (np.abs(expected.boxes - box).max(axis=1) < 1) & (expected.labels == label)
        assert np.abs(expected.scores[is_match] - score).min() < 0.02
