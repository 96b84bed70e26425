"""The commands on a dataset that a plugin reads."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from experiments import rcnn

pytest_plugins = ["dataset_fixtures"]

PLUGIN_SOURCE = """
import rcnn

@rcnn.register_dataset_format("mine")
def read_labels(path, delimiter=";"):
    print("reading")
    if (path / "boxes.list").exists():
        for line in (path / "boxes.list").read_text().splitlines():
            image, label, *box = line.split(delimiter)
            yield {"image": image, "boxes": [box], "labels": [label]}
"""
PLUGIN_OPTION = ("--plugin", "list_format.py")


@pytest.fixture(autouse=True)
def write_plugin(monkeypatch):
    Path("list_format.py").write_text(PLUGIN_SOURCE)
    monkeypatch.setattr("sys.path", list(sys.path))
    yield
    sys.modules.pop("list_format", None)


def test_data_takes_a_plugin_and_settings(builder):
    builder.write_images("x/a.jpg", "b.png")
    builder.write("boxes.list", "x/a.jpg,cat,10,20,50,60\nb.png,cat,1,2,30,40")
    assert "--plugin" in rcnn("data", builder.path, ok=False).stderr
    options = *PLUGIN_OPTION, "--set", "data.mine.delimiter=,", "data.train=missing"
    report = json.loads(rcnn("data", builder.path, "--json", *options).stdout)
    assert report["format"] == "mine"
    assert [image["objects"][0]["box"] for image in report["images"]] == [[1, 2, 30, 40], [10, 20, 50, 60]]
    assert "no split 'missing'" in report["problems"][-1]["detail"]


def test_init_records_the_plugin_which_applies_only_to_its_dataset(builder):
    builder.write_images("mine/a.jpg", "voc/a.jpg")
    builder.write("mine/boxes.list", "a.jpg,cat,10,20,50,60")
    builder.write_voc("voc/a.xml", ("cat", 1, 1, 9, 9))
    rcnn("init", "--data", builder.path / "mine", *PLUGIN_OPTION, "--set", "data.mine.delimiter=,")
    data_settings = tomllib.loads(Path("rcnn.toml").read_text())["data"]
    assert (data_settings["format"], data_settings["mine"]) == ("mine", {"delimiter": ","})

    Path("results.json").write_text(
        '[{"image_id": "a", "category_id": 1, "bbox": [10, 20, 40, 40], "score": 1}]'
    )
    for options, expected_map in [((), 1), (("--data", builder.path / "voc"), 0)]:
        stdout = rcnn("evaluate", "--json", "--detections", "results.json", *PLUGIN_OPTION, *options).stdout
        assert json.loads(stdout.splitlines()[-1])["map_voc07"] == pytest.approx(expected_map)


def test_stages_depend_on_the_labels_and_not_on_their_format(shared_project, monkeypatch):
    monkeypatch.setattr("rcnn.files.SETTLED_SECONDS", -1)
    project = shared_project
    rows = [
        ";".join(map(str, [f"JPEGImages/{path.stem}.jpg", label, *box])) + "\n"
        for path in project.list_annotation_paths()
        for label, box in zip(*project.read_ground_truth(path.stem), strict=True)
    ]
    shutil.rmtree(project.data_directory / "Annotations")
    label_path = project.data_directory / "boxes.list"
    label_path.write_text("".join(rows))
    Path("list_format.py").write_text(PLUGIN_SOURCE.replace('print("reading")', ""))
    assert project.list_outdated_stages(*PLUGIN_OPTION) == []

    artifacts = project.list_artifacts()
    label_path.write_text("".join(rows) + "JPEGImages/x.jpg;cat;1;2;nan;4")
    assert "'mine' returned an invalid dict" in project.run("evaluate", *PLUGIN_OPTION, ok=False).stderr
    assert project.list_artifacts() == artifacts

    label_path.write_text("".join(rows[:-1]))
    assert "evaluate" in project.list_outdated_stages(*PLUGIN_OPTION)
    assert project.run_and_list_steps("evaluate", *PLUGIN_OPTION)[-1] == "evaluate"
