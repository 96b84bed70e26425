"""Which code edits and library upgrades invalidate which stages."""

import shutil
from dataclasses import dataclass
from importlib import metadata

import pytest
from experiments import REPOSITORY, parse_executed_steps

from rcnn.engine.options import ExperimentOptions
from rcnn.engine.planner import Planner
from rcnn.engine.session import Session
from rcnn.stages.backbones.spec import DINOV2
from rcnn.stages.common import settings as stage_settings
from rcnn.store import fingerprints
from rcnn.store.stat_cache import StatCache

WARP_FILES = ["stages/warp.py", "stages/kernels/warp.py"]


def add_statement(source):
    return f"{source}UNUSED = 1\n"


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """Return a function that makes the fingerprints read an edited copy of a file of the checkout."""

    def edit_source(relative_path, transform=add_statement, *, find_source=fingerprints._find_source):
        original = (REPOSITORY / relative_path).read_text()
        edited_path = tmp_path / relative_path.replace("/", "-")
        edited_path.write_text(transform(original))
        assert edited_path.read_text() != original

        def find_edited_source(name):
            source = find_source(name)
            return (edited_path, relative_path) if source and source[1] == relative_path else source

        monkeypatch.setattr(fingerprints, "_find_source", find_edited_source)

    return edit_source


@pytest.mark.parametrize("relative_path", WARP_FILES)
def test_warp_edit_invalidates_pool5_but_not_feature_maps(
    project, shared_project, edit_source, relative_path
):
    edit_source(relative_path)
    assert project.get_status()["features"] == ("stale", f"code changed in {relative_path}")
    assert project.list_outdated_stages() == ["features", "svm", "regress", "evaluate"]
    assert shared_project.list_outdated_stages() == []


@pytest.mark.parametrize("backbone", [DINOV2, "timm/test_resnet", "vgg16"])
@pytest.mark.parametrize("preset", ["shared", "fast", "faster"])
def test_feature_map_presets_do_not_fingerprint_the_warp(trained_project, preset, backbone):
    settings = {"backbone.name": backbone}
    session = Session(
        ExperimentOptions(data=trained_project.data_directory, preset=preset, settings=settings)
    )
    states = Planner(session.workspace).plan([session.build_graph().evaluate])
    code_by_kind = {step.kind: state.record.code for step, state in states.items()}
    assert "stages/feature_maps.py" in code_by_kind["map"]
    assert ("stages/backbones/dinov2.py" in code_by_kind["map"]) == (backbone == DINOV2)
    for kind, code in code_by_kind.items():
        assert code.keys().isdisjoint(WARP_FILES), kind


def test_solver_edit_invalidates_only_the_svms_of_that_solver(project, edit_source):
    liblinear_options = "--set", "svm.solver=liblinear"
    project.run("evaluate", *liblinear_options)
    edit_source("stages/training/liblinear_solver.py")
    assert project.list_outdated_stages() == []
    assert project.list_outdated_stages(*liblinear_options) == ["svm", "evaluate"]
    edit_source("stages/kernels/svm_solver.py")
    assert project.list_outdated_stages() == ["svm", "evaluate"]
    assert project.list_outdated_stages(*liblinear_options) == []


@pytest.mark.parametrize(("method", "expected"), [("estimate_cost", []), ("run", ["regress", "evaluate"])])
def test_step_method_edit_invalidates_only_if_it_can_change_the_artifact(
    project, edit_source, method, expected
):
    def insert_statement(source):
        body_start = source.index(":\n", source.index(f"def {method}(")) + 2
        return f"{source[:body_start]}        unused = 1\n{source[body_start:]}"

    edit_source("pipeline/steps/regress.py", insert_statement)
    assert project.list_outdated_stages() == expected


def test_library_minor_version_is_in_the_key_and_patch_version_is_not(project, monkeypatch):
    major, minor = metadata.version("scikit-learn").split(".")[:2]
    get_version = metadata.version
    monkeypatch.setattr(fingerprints, "_get_minor_version", fingerprints._get_minor_version.__wrapped__)

    def install_version(version):
        monkeypatch.setattr(
            metadata, "version", lambda name: version if name == "scikit-learn" else get_version(name)
        )

    install_version(f"{major}.{minor}.99")
    assert project.list_outdated_stages() == []
    install_version(f"{major}.{int(minor) + 1}.0")
    assert project.list_outdated_stages() == ["regress", "evaluate"]
    assert "scikit-learn" in project.get_status()["regress"][1]


def test_fingerprint_covers_defaults_that_code_uses_directly(monkeypatch):
    def compute_fingerprints():
        code = fingerprints.CodeFingerprints(StatCache())
        return {name: code.compute([f"rcnn.steps.{name}"]) for name in ("rpn", "feature_map", "regress")}

    @dataclass(frozen=True)
    class ChangedSettings(stage_settings.FinetuneSettings):
        weight_decay: float = 0.5

    original = compute_fingerprints()
    monkeypatch.setattr(stage_settings, "FinetuneSettings", ChangedSettings)
    changed = compute_fingerprints()
    assert [name for name in original if original[name] != changed[name]] == ["rpn"]
    monkeypatch.setattr(stage_settings, "DEFAULT_IMAGE_SIZE", 1)
    assert compute_fingerprints()["feature_map"] != original["feature_map"]


def test_code_edit_reruns_its_stage_unless_it_is_a_comment_or_touched(project, tmp_path):
    package = tmp_path / "source" / "rcnn"
    shutil.copytree(REPOSITORY / "pipeline", package)
    shutil.copytree(REPOSITORY / "stages", package / "stages")

    def run_edited_package(*arguments):
        process = project.start_process(*arguments, environment={"PYTHONPATH": str(package.parent)})
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout, parse_executed_steps(stderr)

    def append_source(file_name, text):
        with open(package / "stages" / file_name, "a") as file:
            file.write(text)

    append_source("svm.py", "\n\n# A comment.\n")
    assert "stale" not in run_edited_package("status")[0]
    append_source("svm.py", "UNUSED = 1\n")
    stale_lines = [line for line in run_edited_package("status")[0].splitlines() if " stale " in line]
    assert [line.split()[0] for line in stale_lines] == ["svm", "evaluate"]
    assert "code changed in stages/svm.py" in stale_lines[0]
    assert run_edited_package("evaluate", "--touch")[1] == []
    append_source("regress.py", "UNUSED = 1\n")
    # The rebuilt regressors have the same bytes, so the evaluation stays up to date.
    assert run_edited_package("evaluate")[1] == ["regress"]
