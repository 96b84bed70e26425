"""`rcnn report`."""

import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import numpy as np
import pytest

from rcnn.reporting.report.charts import Line, create_line_chart

MARKUP = '<img src=x onerror="alert(1)">{{7*7}} 猫'


def render_report(project, *options):
    project.run("report", *options)
    return Path("report.html").read_text("utf-8")


def test_report_is_built_from_the_artifacts_and_is_self_contained(project):
    assert project.run_and_list_steps("report") == []
    page = Path("report.html").read_text("utf-8")
    metrics = project.run_json("evaluate")
    assert f"<b>{100 * metrics['map_voc07']:.1f}</b> mAP, VOC 2007" in page
    for name, class_metrics in metrics["classes"].items():
        assert f"<bdi>{name}</bdi> <b>{100 * class_metrics['ap_voc07']:.1f}</b>" in page
    for text in ("svm.c=0.01", "hardest negatives", "train0", "<b>svm</b><small>"):
        assert text in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith(("#", "data:image/jpeg;base64,/9j/")) for link in links)


def test_report_says_when_the_hard_negatives_omit_classes(trained_project, monkeypatch):
    monkeypatch.setattr("rcnn.reporting.report.training_section.MAX_GALLERY_CLASS_COUNT", 2)
    assert "The first 2 classes are shown." in render_report(trained_project)


def test_report_of_faster_has_both_losses_and_no_mining(trained_faster_project):
    page = render_report(trained_faster_project)
    assert re.findall(r"<figcaption>Loss of (\w+)", page) == ["rpn", "finetune"]
    assert "hardest negatives" not in page


def test_report_attributes_the_largest_loss_to_too_few_proposals(shared_project):
    options = "--set", "proposals.limit=6"
    page = render_report(shared_project, *options)
    assert "<b>The proposals</b> lose the most" in page
    summary = shared_project.run_json("proposals", *options)["test"]
    assert f"covers: {round((1 - summary['recall']) * summary['objects'])} of {summary['objects']}" in page


def test_report_escapes_markup_in_class_names(shared_project):
    for path in shared_project.list_annotation_paths():
        path.write_text(path.read_text().replace(">disc<", f">{MARKUP.replace('<', '&lt;')}<"), "utf-8")
    page = render_report(shared_project)
    assert MARKUP in unescape(page)
    assert "<img src=x" not in page
    if not shutil.which("chromium"):
        pytest.skip("checking the parsed DOM needs Chromium")
    command = ["chromium", "--headless", "--no-sandbox", "--dump-dom", Path("report.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60).stdout
    assert '<bdi>&lt;img src=x onerror="alert(1)"&gt;{{7*7}} 猫</bdi>' in dom
    assert 'src="x"' not in dom


def test_report_replaces_a_report_but_no_other_file(project):
    assert render_report(project) == render_report(project)
    Path("report.html").write_text("my notes")
    assert "not a report" in project.run("report", ok=False).stderr
    assert Path("report.html").read_text() == "my notes"


def test_line_chart_positions_agree_with_its_ticks():
    chart = create_line_chart("", "", [Line("", np.array([1, 10, 100]), np.array([0, 0.3, 0.7]))], log_x=True)
    assert chart.x_ticks == [(0, "1"), (50, "10"), (100, "100")]
    assert chart.y_ticks == [(100, "0"), (75, "0.2"), (50, "0.4"), (25, "0.6"), (0, "0.8")]
    assert chart.lines == [("", "0.0,100.0 50.0,62.5 100.0,12.5")]
