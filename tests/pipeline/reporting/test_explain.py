"""`rcnn explain`."""

import json
import re

import pytest
from experiments import rcnn
from PIL import Image

TITLES_BY_FIXTURE = {
    "trained_project": {"Segmentation", "Warped crops", "Background SVM"},
    "trained_shared_project": {"Pooling"},
    "trained_faster_project": {"Anchors", "Objectness"},
}


def collect_captions(monkeypatch, *arguments):
    """Run `rcnn explain`, and return each panel's caption by title."""
    captions = {}

    def record_panels(panels, _):
        captions.update({panel.title: panel.caption for panel in panels})
        return panels[0].pixels

    monkeypatch.setattr("rcnn.reporting.explain.explanation.arrange_panels", record_panels)
    rcnn("explain", *arguments)
    return captions


@pytest.mark.parametrize("fixture_name", TITLES_BY_FIXTURE)
def test_explain_draws_every_stage_for_any_image(request, monkeypatch, fixture_name):
    project = request.getfixturevalue(fixture_name)
    arguments = project.get_image_path("val000"), "--model", project.model_path
    Image.new("RGB", (300, 1)).save("thin.png")
    for image_path in "thin.png", project.get_image_path("val000"):
        rcnn("explain", image_path, "--model", project.model_path)
        assert Image.open("explained.png").width > 1400
    assert "never overwritten" in rcnn("explain", "thin.png", "-o", "thin.png", ok=False).stderr

    captions = collect_captions(monkeypatch, *arguments)
    assert captions.keys() >= TITLES_BY_FIXTURE[fixture_name] | {"Proposals", "Top scores", "Box regression"}
    assert ("Background SVM" in captions) == (fixture_name == "trained_project")
    detection_count = len(json.loads(rcnn("detect", *arguments, "--json").stdout)["detections"])
    assert captions["After NMS"].startswith(f"{detection_count} left")


def test_explain_counts_the_regions_that_the_background_svm_discards(trained_project, monkeypatch):
    arguments = trained_project.get_image_path("val000"), "--model", trained_project.model_path
    caption = collect_captions(monkeypatch, *arguments)["Background SVM"]
    assert 0 < int(re.match(r"(\d+) of 60 regions are discarded", caption)[1]) < 60


@pytest.mark.parametrize(
    ("settings", "title", "expected"),
    [
        (
            "proposals.method=columns",
            "Proposals",
            "The top 4 of 4 boxes from the proposals plugin 'columns'.",
        ),
        ("proposals.method=columns proposals.columns.count=0", "After NMS", "0 left"),
        ("detect.nms_method=first", "After NMS", "3 left by the NMS plugin 'first'."),
        ("detect.nms_method=soft", "After NMS", "left after Soft-NMS"),
    ],
)
def test_explain_names_the_selected_methods(
    trained_project, detection_plugin_path, monkeypatch, settings, title, expected
):
    arguments = trained_project.get_image_path("val000"), "--model", trained_project.model_path
    captions = collect_captions(monkeypatch, *arguments, "--set", settings)
    assert expected in captions[title]
    assert ("Segmentation" in captions) == settings.startswith("detect")
