"""Proposal and NMS plugins through the commands."""

import json

import h5py
import numpy as np
import pytest
from experiments import compute_iou, rcnn, train_and_evaluate_model

from rcnn import Detector, register_nms, register_proposals
from rcnn.config.loader import load_settings
from rcnn.stages.common.components import REGISTRIES

PLUGIN_SOURCE = """
import numpy as np
import rcnn

calls = []

@rcnn.register_proposals("windows")
def propose(image, side=56):
    calls.append(image.shape)
    print("This must not break --json.")
    return [(x, y, x + side, y + side) for y in range(0, 200, 28) for x in range(0, 224, 28)]

@rcnn.register_nms("best")
def keep_best(boxes, scores, count=2):
    keep = np.argsort(scores)[-count:]
    return keep, scores[keep] / 1
"""
SELECTION = "--set", "proposals.method=windows", "detect.nms_method=best"


@pytest.fixture
def plugin_path(tmp_path):
    path = tmp_path / "user_stages.py"
    path.write_text(PLUGIN_SOURCE)
    return path


def test_plugins_train_detect_and_rerun_only_what_uses_them(shared_project, plugin_path, monkeypatch):
    project = shared_project
    builtin_components = {key: dict(registry._components) for key, registry in REGISTRIES.items()}
    options = *SELECTION, "proposals.windows.side=60", "--plugin", plugin_path
    assert train_and_evaluate_model(project, *options) > 0.1
    assert project.list_outdated_stages(*options) == []

    with h5py.File(find_latest_proposal_file(project)) as file:
        # The last two rows of windows are outside the image, and the last column is clipped.
        assert file["boxes"][[0, 47]].tolist() == [[0, 0, 60, 60], [196, 140, 224, 160]]

    plugin_path.write_text(PLUGIN_SOURCE.replace("/ 1", "/ 2"))
    assert project.get_status(*options)["evaluate"] == ("stale", "code changed in the NMS plugin 'best'")
    assert project.run_and_list_steps("evaluate", *options) == ["evaluate"]
    status = project.get_status(*options, "--set", "proposals.windows.side=50")
    assert status["proposals"] == ("stale", "proposals.windows.side changed from 60 to 50")
    assert status["features"][0] == "fresh"
    project.run("report", "-o", project.directory / "report.html", *options)

    for key, components in builtin_components.items():
        monkeypatch.setattr(REGISTRIES[key], "_components", components)
    arguments = "detect", project.get_image_path("val000"), "--model", project.model_path, "--json"
    message = rcnn(*arguments, ok=False).stderr
    assert "needs the proposals plugin 'windows' and the NMS plugin 'best'" in message
    rcnn(*arguments, "--set", "proposals.method=selective_search", "detect.nms_method=greedy")
    result = rcnn(*arguments, "--threshold", 0, "--set", "detect.best.count=1", "--plugin", plugin_path)
    labels = [detection["label"] for detection in json.loads(result.stdout)["detections"]]
    assert sorted(labels) == ["disc", "square", "triangle"]


def find_latest_proposal_file(project):
    return max(project.cache_directory.glob("proposals/??/*.h5"), key=lambda path: path.stat().st_mtime_ns)


def test_init_stores_the_parameters_of_a_plugin(trained_project, plugin_path):
    options = *SELECTION, "proposals.windows.side=60", "--plugin", plugin_path
    rcnn("init", "--data", trained_project.data_directory, *options)
    assert load_settings()[1].proposals.method.parameters == {"side": 60}


def raise_error(*_):
    raise ValueError("no luck")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: np.ones((3, 5)), "shape (n, 4), but returned (3, 5)"),
        (lambda image: [[0, 0, np.nan, 9]], "NaN"),
        (lambda image: [[0, 0, 9, 9], [1]], "not an array"),
        (lambda image: None, "not NoneType"),
        (lambda image: [[50, 50, 10, 10]], "[x1, y1, x2, y2]"),
        (raise_error, "raised ValueError in"),
    ],
)
def test_faulty_proposals_name_the_plugin_and_image_and_keep_the_cache(shared_project, function, message):
    register_proposals("faulty")(function)
    artifacts = shared_project.list_artifacts()
    stderr = shared_project.run("evaluate", "--set", "proposals.method=faulty", ok=False).stderr
    assert ".jpg: The proposals plugin 'faulty'" in stderr
    assert message in stderr
    assert shared_project.list_artifacts() == artifacts
    assert shared_project.list_outdated_stages() == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda boxes, scores: np.arange(2), "the tuple (indices, scores)"),
        (lambda boxes, scores: ([0], scores), "one shape"),
        (lambda boxes, scores: ([len(boxes)], [0.5]), "indices from 0"),
        (lambda boxes, scores: ([0, 0], [0.5, 0.5]), "distinct"),
        (lambda boxes, scores: (scores > 0.5, scores), "integer indices"),
        (lambda boxes, scores: ([0], [np.nan]), "NaN"),
        (lambda boxes, scores: ([0], [2]), "in [0, 1]"),
        (raise_error, "no luck"),
    ],
)
def test_faulty_nms_names_the_plugin_and_image(shared_project, function, message):
    register_nms("faulty")(function)
    stderr = shared_project.run("evaluate", "--set", "detect.nms_method=faulty", ok=False).stderr
    assert ".jpg: The NMS plugin 'faulty'" in stderr
    assert message in stderr


@pytest.mark.parametrize("fixture_name", ["project", "shared_project"])
def test_images_without_proposals_are_valid(request, fixture_name):
    register_proposals("none")(lambda image: [])
    project = request.getfixturevalue(fixture_name)
    assert project.train("--set", "proposals.method=none")["map_voc07"] == 0


def test_torchvision_nms_as_a_plugin_reproduces_the_builtin(trained_shared_project):
    @register_nms("torchvision")
    def apply_nms(boxes, scores, iou_threshold=0.3):
        import torch
        from torchvision.ops import nms

        keep = nms(torch.tensor(boxes).double(), torch.tensor(scores), iou_threshold)
        return keep, scores[keep.numpy()]

    def detect(method):
        settings = {"detect.nms_method": method, "detect.vote": 1}
        detector = Detector.load(trained_shared_project.model_path, settings=settings)
        return detector(trained_shared_project.get_image_path("val000"), threshold=0)

    expected = detect("greedy")
    np.testing.assert_array_equal(detect("torchvision").boxes, expected.boxes)
    soft = detect("soft")
    assert soft.scores[0] == expected.scores[0]
    is_best_class = soft.labels == soft.labels[0]
    assert compute_iou(soft.boxes[:1], soft.boxes[is_best_class][1:]).max() > 0.3
