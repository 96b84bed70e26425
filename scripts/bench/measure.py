"""Measuring the time and peak memory of a command or a function, each in a new process."""

import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rcnn.stages.common.errors import RcnnError
from scripts.bench.results import Measurement
from scripts.bench.workload import Setup, Workload

ROOT = Path(__file__).resolve().parents[2]
RCNN = Path(sys.executable).with_name("rcnn")
# `-o install` prevents make from installing anything into the measured environment.
MAKE = ("make", "-s", "-f", ROOT / "Makefile", "-o", "install", f"VENV={sys.prefix}")
_STOPWATCH_PATH = Path(__file__).with_name("stopwatch.py")


def measure_command(name: str, command: Sequence[object], *, repeat_count: int = 1) -> Measurement:
    """Return the run with the median time. Runs start in an empty directory, so no `rcnn.toml` applies."""
    arguments = list(map(str, command))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment.pop("MAKEFLAGS", None)  # It holds the variables of an enclosing `make bench DATA=...`.
    measurements = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as directory:
            report_path = Path(directory, "report.json")
            process = subprocess.run(
                [sys.executable, "-S", _STOPWATCH_PATH, report_path, *arguments],
                cwd=directory,
                env=environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                raise RcnnError(f"{name} failed: {shlex.join(arguments)}\n{process.stderr}")
            measurements.append(Measurement(name, *json.loads(report_path.read_text()), process.stdout))
    return sorted(measurements, key=lambda measurement: measurement.seconds)[repeat_count // 2]


def measure_function(name: str, setup: Setup, workload: Workload) -> Measurement:
    """Time the function that `setup(workload)` returns. The peak memory includes the setup."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "exchange.pickle")
        path.write_bytes(pickle.dumps((setup, workload)))
        measurement = measure_command(name, [sys.executable, "-m", "scripts.bench.worker", path])
        seconds, cpu_seconds, result = pickle.loads(path.read_bytes())
    return replace(measurement, seconds=seconds, cpu_seconds=cpu_seconds, result=result)
