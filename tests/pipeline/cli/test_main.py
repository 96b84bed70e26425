"""What every command has in common: startup imports, JSON output and error messages."""

import json
import subprocess
import sys

import pytest
import torch


def print_imports_at_exit(*module_names):
    """Return Python statements that print which of these modules the process has imported."""
    return f"import atexit, sys; atexit.register(lambda: print({set(module_names)} & set(sys.modules)))"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_no_numerical_library(arguments):
    script = (
        f"{print_imports_at_exit('numpy', 'torch', 'PIL', 'h5py')}\nfrom rcnn.cli.main import main\nmain()"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert stdout.startswith("Usage: rcnn")
    assert stdout.endswith("set()\n")


def assert_imports_neither_torch_nor_numba(project, *arguments):
    process = project.start_process(*arguments, setup_code=print_imports_at_exit("torch", "numba"))
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert stdout.endswith("set()\n")


@pytest.mark.parametrize("command", ["status", "evaluate", "train"])
def test_up_to_date_run_imports_neither_torch_nor_numba(project, command):
    assert_imports_neither_torch_nor_numba(project, command)


def test_up_to_date_faster_run_imports_neither_torch_nor_numba(trained_faster_project, tmp_path):
    project = trained_faster_project.copy(tmp_path / "faster")
    for command in ("status", "train"):
        assert_imports_neither_torch_nor_numba(project, command)


def test_json_output_includes_the_warnings(shared_project):
    assert "warnings" not in shared_project.run_json("evaluate")
    for command in ("status", "evaluate"):
        result = shared_project.run(command, "--json", "--set", "warp.size=99")
        assert json.loads(result.stdout)["warnings"] == ["the preset shared does not use warp.size."]
        assert "Warning: the preset shared does not use warp.size." in result.stderr


def test_out_of_memory_at_the_smallest_batch_gives_a_message(project, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr("rcnn.stages.backbones.modules.Backbone.compute_pool5", raise_out_of_memory)
    assert "ran out of memory" in project.run("features", "--set", "backbone.engine=plain", ok=False).stderr
