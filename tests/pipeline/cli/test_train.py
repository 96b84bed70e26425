"""Which files `rcnn train -o` replaces."""

from pathlib import Path

import pytest

from rcnn.inference.model_file import read_model_file


def test_train_does_not_replace_an_image(untrained_project):
    path = untrained_project.get_image_path("val000")
    expected = path.read_bytes()
    assert "not a model" in untrained_project.run("train", "-o", path, ok=False).stderr
    assert path.read_bytes() == expected
    assert not untrained_project.list_artifacts()


def test_train_replaces_only_a_corrupt_or_outdated_model(project):
    expected = project.model_path.read_bytes()
    assert "is up to date" in project.run("train", "-o", project.model_path).stderr.splitlines()[-1]
    project.model_path.write_bytes(expected[:-1])
    project.train()
    assert project.model_path.read_bytes() == expected
    project.train("--set", "detect.nms=0.4")
    assert read_model_file(project.model_path).settings.detect.nms == 0.4


@pytest.mark.parametrize("kind", ["not a model", "read-only", "symbolic link", "dangling link"])
@pytest.mark.parametrize("name", ["out.rcnn", "out.previous.rcnn"])
def test_protected_output_or_backup_is_rejected_before_training(
    trained_project, untrained_project, name, kind
):
    path = Path(name)
    content = trained_project.model_path.read_bytes()
    if kind.endswith("link"):
        path.symlink_to(trained_project.model_path if kind == "symbolic link" else "missing")
    else:
        path.write_bytes(content if kind == "read-only" else b"my notes")
        path.chmod(0o444 if kind == "read-only" else 0o644)
    if name != "out.rcnn":
        Path("out.rcnn").write_bytes(content)
    inode = path.lstat().st_ino
    stderr = untrained_project.run("train", "-o", "out.rcnn", ok=False).stderr
    assert name in stderr
    assert kind.replace("dangling", "symbolic") in stderr
    assert path.lstat().st_ino == inode
    assert not untrained_project.list_artifacts()


def test_retraining_keeps_the_previous_model_as_a_backup(project):
    backup_path = project.directory / "model.previous.rcnn"
    for iou_threshold in (0.4, 0.5):
        expected = project.model_path.read_bytes()
        options = "-o", project.model_path, "--set", f"detect.nms={iou_threshold}"
        assert str(backup_path) in project.run("train", *options).stderr
        assert str(backup_path) not in project.run("train", *options).stderr
        assert backup_path.read_bytes() == expected != project.model_path.read_bytes()
