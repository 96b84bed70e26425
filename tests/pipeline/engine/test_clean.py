"""`rcnn clean`."""

from experiments import SHARED_CONFIG, rcnn


def clean_without_settings(project):
    return rcnn("clean", "--yes", "--data", project.data_directory, "--cache", project.cache_directory).stdout


def test_clean_without_settings_keeps_the_latest_run_of_each_preset(project):
    project.config_path.write_text(SHARED_CONFIG)
    project.run("train")
    project.run("evaluate")
    expected = project.list_artifacts()
    assert "Deleted 0 of 0" in clean_without_settings(project)
    assert project.list_artifacts() == expected


def test_partial_run_does_not_displace_the_latest_evaluated_run(untrained_project):
    project = untrained_project
    project.run("train")
    project.run("svm", "--set", "svm.c=0.5")
    project.run("svm", "--set", "svm.c=0.25")
    lines = clean_without_settings(project).splitlines()
    assert "svm: svm.c changed from 0.5 to" in lines[0]
    assert lines[1].startswith("Deleted 1 of 1")
    assert project.run_and_list_steps("train") == []
    assert project.run_and_list_steps("svm", "--set", "svm.c=0.25") == []


def test_clean_deletes_only_outdated_artifacts_and_only_when_confirmed(project):
    cache_directory = project.cache_directory
    current = project.list_artifacts()
    project.run("evaluate", "--set", "svm.c=0.5")
    project.run("evaluate")  # The latest run is never outdated.
    outdated = project.list_artifacts() - current
    user_files = [cache_directory / "notes.txt", (cache_directory / min(outdated)).with_name("user.h5")]
    for path in user_files:
        path.write_text("user content")

    listing = project.run_json("clean")
    assert set(listing["outdated"]) == {str(cache_directory / artifact) for artifact in outdated}
    assert listing["deleted"] == 0
    assert project.list_artifacts() > current | outdated

    assert project.run_json("clean", "--yes")["deleted"] == 2
    assert [path.read_text() for path in user_files] == ["user content"] * 2
    user_files[1].unlink()
    assert project.list_artifacts() == current


def test_clean_keeps_the_artifacts_of_another_dataset(project, untrained_project):
    other_options = "--data", untrained_project.data_directory, "--set", "svm.c=0.5"
    outdated = project.list_artifacts("svm")
    project.run("evaluate", *other_options)
    project.run("evaluate", "--set", "proposals.limit=7")
    expected = project.list_artifacts("svm") - outdated
    assert len(expected) == 2
    project.run("clean", "--yes", "--set", "proposals.limit=7")
    assert project.list_artifacts("svm") == expected
    assert project.run_and_list_steps("evaluate", *other_options) == []
