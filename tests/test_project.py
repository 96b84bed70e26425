"""The package list and the Makefile."""

import configparser
import json
import shutil
import subprocess
import sys

import pytest
from experiments import REPOSITORY

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(REPOSITORY / "setup.cfg")
    expected = {
        ".".join([package, *path.parent.relative_to(REPOSITORY / directory).parts])
        for directory, package in {"pipeline": "rcnn", "stages": "rcnn.stages"}.items()
        for path in (REPOSITORY / directory).rglob("*.py")
    }
    assert set(config["options"]["packages"].split()) == expected


@needs_make
def test_make_passes_variables_without_shell_expansion(tmp_path):
    executable = tmp_path / "bin" / "rcnn"
    executable.parent.mkdir()
    executable.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))")
    executable.chmod(0o755)
    (tmp_path / ".installed").touch()

    def run_make(*arguments):
        command = ["make", "--no-print-directory", "-C", REPOSITORY, f"VENV={tmp_path}", *arguments]
        return json.loads(subprocess.check_output(command, env={"PATH": "/usr/bin:/bin"}))

    path = """my "images" $HOME `id` it's; #1 $(shell id)"""
    assert run_make("svm") == run_make("svm", "FORCE=0") == ["svm"]
    arguments = run_make("svm", f"DATA={path}", "SET=a=1 b=2", "FORCE=1")
    assert arguments == ["svm", "--data", path, "--set", "a=1 b=2", "--force"]
    assert run_make("compare", "GRID=a=1,2 b=3") == ["compare", "--grid", "a=1,2 b=3"]
    assert run_make("status", f"PLUGIN={path}") == ["status", "--plugin", path]
    assert run_make("detect", "IMAGE=a.jpg", "PLUGIN=my.py") == ["detect", "--plugin", "my.py", "--", "a.jpg"]
    assert run_make("rpn2", "PRESET=faster") == ["rpn2", "--preset", "faster"]
    assert run_make("detect", f"IMAGE={path}", "MODEL=m.rcnn") == ["detect", "--model", "m.rcnn", "--", path]


@needs_make
@pytest.mark.parametrize("interpreter", ["missing", "wrong version", "wrong environment"])
def test_make_stops_before_installing_with_another_python(tmp_path, interpreter):
    python = tmp_path / ("env/bin/python" if interpreter == "wrong environment" else "python")
    if interpreter != "missing":
        python.parent.mkdir(parents=True, exist_ok=True)
        python.write_text("#!/bin/sh\necho Python 3.15.1")
        python.chmod(0o755)
    files_before = set(tmp_path.rglob("*"))
    command = ["make", "-C", REPOSITORY, f"VENV={tmp_path / 'env'}", f"PYTHON={python}", "install"]
    result = subprocess.run(command, capture_output=True, text=True)
    required_version = (REPOSITORY / ".python-version").read_text().strip()
    assert result.returncode != 0
    assert f"Python {required_version}" in result.stderr
    assert set(tmp_path.rglob("*")) == files_before
