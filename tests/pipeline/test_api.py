"""`rcnn.Experiment`, against the command line and the model file."""

import json
import logging
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from experiments import Project, parse_executed_steps

import rcnn
from rcnn.datasets.images.decoding import read_image
from rcnn.inference.model import ModelInput


def create_experiment(project, **options):
    return rcnn.Experiment(config=project.config_path, cache=project.cache_directory, device="cpu", **options)


def pop_executed_steps(caplog):
    steps = parse_executed_steps("\n".join(caplog.messages))
    caplog.clear()
    return steps


@dataclass(frozen=True)
class ProjectWithOwnCache(Project):
    cache_directory: Path = Path()


@pytest.fixture
def cached_project(trained_project, tmp_path):
    """`trained_project` with a copy of its cache. It is faster than `project`, but its data is read-only."""
    cache_directory = shutil.copytree(trained_project.cache_directory, tmp_path / "cache")
    return ProjectWithOwnCache(trained_project.directory, cache_directory)


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "rcnn")
    return caplog


def test_results_equal_the_json_of_the_commands(cached_project, capsys):
    experiment = create_experiment(cached_project, jobs=np.int64(1))
    metrics = experiment.evaluate()
    expected = cached_project.run_json("evaluate")
    assert metrics.to_dict() == expected
    assert (metrics.map_voc07, metrics.image_count) == (expected["map_voc07"], 6)
    assert metrics.without_regression.map_coco == expected["without_regression"]["map_coco"]
    assert metrics.classes["disc"].ap_coco75 == expected["classes"]["disc"]["ap_coco75"]
    assert experiment.get_status().to_dict() == cached_project.run_json("status")
    for stage in ("proposals", "features", "svm", "evaluate"):
        assert experiment.run_stage(stage).to_dict() == cached_project.run_json(stage)
    experiment.evaluate(force=True)
    assert capsys.readouterr() == ("", "")


def test_area_under_each_curve_is_the_all_point_ap(cached_project):
    metrics = create_experiment(cached_project, settings={"svm.c": np.float32(1e-5)}).evaluate()
    assert metrics.map_voc != metrics.without_regression.map_voc
    for values in (*metrics.classes.values(), *metrics.without_regression.classes.values()):
        envelope = np.maximum.accumulate(values.precision[::-1])[::-1]
        assert np.diff(values.recall, prepend=0) @ envelope == pytest.approx(values.ap_voc)
        assert (np.diff(values.scores) <= 0).all()


@pytest.mark.parametrize(
    "fixture_name", ["trained_project", "trained_shared_project", "trained_faster_project"]
)
def test_proposals_and_features_are_those_of_the_model_file(request, fixture_name, tmp_path):
    project = request.getfixturevalue(fixture_name).copy(tmp_path / "copy")
    experiment = create_experiment(project)
    model = rcnn.Detector.load(project.model_path, "cpu").model
    for path in map(project.get_image_path, ("train001", "val002")):
        image = read_image(path)
        inputs = ModelInput(image.width, image.height, image=image)
        model.predict(inputs)
        expected = inputs.regions.classifier_features.read_rows(np.arange(len(inputs.proposals)))
        np.testing.assert_allclose(experiment.get_proposals(path), inputs.proposals, atol=1e-3)
        np.testing.assert_allclose(experiment.get_features(path), expected, atol=1e-4)


def test_one_image_is_computed_alone_and_its_artifacts_are_reused(trained_project, untrained_project):
    untrained_project.get_image_path("val001").write_bytes(
        untrained_project.get_image_path("val001").read_bytes()[:2000]
    )
    experiment = create_experiment(untrained_project)
    sample = rcnn.load_dataset(untrained_project.data_directory).samples[0]
    boxes = experiment.get_proposals(sample.path)
    [artifact] = untrained_project.list_artifacts()
    with h5py.File(trained_project.cache_directory / artifact) as file:
        np.testing.assert_array_equal(boxes, file["boxes"])
    Path("link.jpg").symlink_to(sample.path)
    for image in (sample, sample.name, os.path.relpath(sample.path), "link.jpg"):
        np.testing.assert_array_equal(experiment.get_proposals(image), boxes)
    assert experiment.get_features(sample.name).shape == (60, 256 * 2 * 2)
    assert len(untrained_project.list_artifacts() & trained_project.list_artifacts()) == 2
    assert "21 of 22 images to do" in experiment.get_status().get_stage("proposals").reason
    assert experiment.find_outdated_artifacts() == []


def test_unknown_image_error_suggests_a_name(cached_project):
    experiment = create_experiment(cached_project)
    shutil.copy(cached_project.get_image_path("val003"), "val003.jpg")
    for image in ("val003", "val003.jpg"):
        with pytest.raises(rcnn.RcnnError, match="not a labeled image .* 'JPEGImages/val003.jpg'"):
            experiment.get_proposals(image)
    with pytest.raises(rcnn.RcnnError, match="path or name .* got ndarray"):
        experiment.get_features(np.zeros((9, 9, 3), np.uint8))


def test_train_returns_the_model_of_the_command_and_writes_only_if_asked(cached_project):
    experiment = create_experiment(cached_project)
    path = cached_project.get_image_path("val000")
    expected = rcnn.Detector.load(cached_project.model_path, "cpu")
    detector = experiment.train()
    assert not os.listdir()
    assert detector.settings == expected.settings
    np.testing.assert_array_equal(detector(path).scores, expected(path).scores)
    np.testing.assert_array_equal(experiment.train("new.rcnn")(path).boxes, expected(path).boxes)
    assert Path("new.rcnn").read_bytes() == cached_project.model_path.read_bytes()

    assert detector.evaluate(str(cached_project.data_directory)) == experiment.evaluate()
    with pytest.raises(rcnn.RcnnError, match="trained on all 16"):
        detector.evaluate(rcnn.load_dataset(cached_project.data_directory), split="train")


def test_each_call_sees_edited_labels_images_and_settings_files(project, info_log):
    experiment = create_experiment(project)
    info_log.clear()
    object_count = experiment.evaluate().object_count
    project.add_object("val000", "disc", (5, 5, 60, 60))
    assert experiment.evaluate().object_count == object_count + 1
    assert sum(message.startswith("Dataset") for message in info_log.messages) == 1
    assert pop_executed_steps(info_log) == ["evaluate"]

    with project.get_image_path("val001").open("ab") as file:
        file.write(b"\0")
    assert experiment.get_status().get_stage("proposals").reason.startswith("images changed")
    project.config_path.write_text(project.config_path.read_text().replace("c = 0.01", "c = 0.02"))
    assert "svm.c changed from 0.01 to 0.02" in experiment.get_status().get_stage("svm").reason

    project.add_object("val000", "ring", (5, 5, 60, 60))
    experiment.get_status()
    experiment.get_status()
    assert info_log.messages == ["Class with no training example, never detected: ring"]


def test_each_call_uses_the_plugin_that_is_registered_now(untrained_project, monkeypatch):
    rcnn.register_proposals("fixed")(lambda image: [[0, 0, 40, 40]])
    experiment = create_experiment(untrained_project, settings={"proposals.method": "fixed"})
    assert experiment.get_proposals("JPEGImages/val000.jpg").tolist() == [[0, 0, 40, 40]]
    rcnn.register_proposals("fixed")(lambda image: [[0, 0, 50, 50]])
    assert experiment.get_proposals("JPEGImages/val000.jpg").tolist() == [[0, 0, 50, 50]]


def test_source_edit_after_its_import_is_an_error_until_a_restart(cached_project, monkeypatch, tmp_path):
    source_path = tmp_path / "svm.py"
    source_path.touch()
    monkeypatch.setattr("rcnn.store.imported_sources._imported_files", {})
    monkeypatch.setattr("rcnn.steps.svm.__file__", str(source_path))
    experiment = create_experiment(cached_project)
    experiment.evaluate()
    os.utime(source_path, (0, 0))
    experiment.run_stage("regress", force=True)
    with pytest.raises(rcnn.RcnnError, match="svm.py changed after Python imported it"):
        experiment.run_stage("svm", force=True)


def test_chdir_after_construction_changes_no_path(project, monkeypatch):
    other_directory = Path.cwd()
    Path("rcnn.toml").write_text("preset = 'shared'")
    monkeypatch.chdir(project.directory)
    shutil.copy("experiment.toml", "rcnn.toml")
    experiments = [
        rcnn.Experiment(config="experiment.toml"),
        rcnn.Experiment(Path("data")),
        rcnn.Experiment(settings={"data.path": "data"}),
    ]
    monkeypatch.chdir(other_directory)
    for experiment in experiments:
        assert {stage.state for stage in experiment.get_status()} == {"fresh"}
    assert os.listdir() == ["rcnn.toml"]


def test_compare_takes_arrays_and_reports_a_failed_combination(cached_project):
    grid = {"svm.c": np.array([0.01, 0.0001], np.float32), "svm.layer": ("pool5", "fc7")}
    comparison = create_experiment(cached_project).compare(grid)
    assert [run.settings["svm.c"] for run in comparison] == [0.01, 0.01, 0.0001, 0.0001]
    assert comparison[2].metrics.to_dict() == cached_project.run_json("evaluate", "--set", "svm.c=0.0001")
    assert comparison[3].metrics is None
    assert "lacks fc6" in comparison[3].error
    assert json.loads(json.dumps(comparison.to_dict()))["runs"][1]["not_run"] == comparison[1].error
    options = "--grid", "svm.c=0.01,0.0001", "svm.layer=pool5,fc7"
    assert f"{comparison}\n" == cached_project.run("compare", *options).stdout


@pytest.mark.parametrize("values", [0.01, "0.01", [], np.array(0.01)])
def test_compare_rejects_values_that_are_no_list(trained_project, values):
    with pytest.raises(rcnn.RcnnError, match="svm.c must be a non-empty list"):
        create_experiment(trained_project).compare({"svm.c": values})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No dataset is selected"),
        ({"data": "missing"}, "There is no dataset at"),
        ({"data": ["images"]}, "data must be a str or a Path, got list"),
        ({"data": ".", "jobs": 1.5}, "jobs must be a positive integer"),
        ({"data": ".", "settings": {"svm.cc": 1}}, "Did you mean svm.c"),
    ],
)
def test_invalid_arguments_fail_at_construction(options, message):
    with pytest.raises(rcnn.RcnnError, match=message):
        rcnn.Experiment(**options)


def test_outdated_artifacts_are_listed_and_deleted(cached_project):
    experiment = create_experiment(cached_project, settings={"detect.nms": 0.9})
    [outdated] = cached_project.list_artifacts("evaluate")
    experiment.evaluate()
    artifacts = cached_project.list_artifacts()
    [group] = experiment.find_outdated_artifacts()
    assert repr(group).startswith("<OutdatedGroup evaluate (1 file, ")
    assert experiment.delete_outdated_artifacts([]) == 0
    assert experiment.delete_outdated_artifacts() == 1
    assert artifacts - cached_project.list_artifacts() == {outdated}


def test_results_have_a_short_repr_and_escaped_html(cached_project):
    experiment = create_experiment(cached_project)
    dataset = rcnn.load_dataset(str(cached_project.data_directory))
    assert "samples=22, classes=3, splits={'train': 16, 'val': 6}" in repr(dataset)
    metrics = experiment.evaluate()
    assert repr(metrics).startswith(f"Metrics(map_voc07={metrics.map_voc07:.3f}, ")
    assert len(repr(metrics)) < 110
    comparison = experiment.compare({"data.test": ["val", "<b>ring"]})
    for result in (replace(metrics, classes={"<b>ring": metrics.classes["disc"]}), comparison):
        assert "&lt;b&gt;ring" in result._repr_html_()
        assert "<b>" not in result._repr_html_()
    assert experiment.get_status()._repr_html_().count("up to date") == 5
