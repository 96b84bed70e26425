"""The overhead of Dask: the same commands on local threads, and on as many local worker processes."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from scripts.bench.experiments import ExperimentSpec
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_command
from scripts.bench.results import Comparison, Row

MAX_OVERHEAD = 0.1
LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
# The numbers of training and test images.
PROPOSALS_SPLIT = (699, 1)
CLASSIC_SPLIT = (45, 15)
SHARED_SPLIT = (120, 40)


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    proposals_spec, classic_spec, shared_spec = (
        inputs.create_subset_spec(train_count, test_count=test_count)
        for train_count, test_count in (PROPOSALS_SPLIT, CLASSIC_SPLIT, SHARED_SPLIT)
    )
    yield Comparison(
        f"`rcnn proposals` on Dask, {sum(PROPOSALS_SPLIT)} images",
        _compare_executors(inputs, proposals_spec, ["proposals"]),
    )
    yield Comparison(
        f"`rcnn evaluate` on Dask, `classic` on pool5, {sum(CLASSIC_SPLIT)} images",
        _compare_executors(inputs, classic_spec.with_settings({"svm.layer": "pool5"}), ["evaluate"]),
    )
    yield Comparison(
        f"`rcnn evaluate` on Dask, `shared`, {sum(SHARED_SPLIT)} images",
        _compare_executors(inputs, replace(shared_spec, settings={}), ["evaluate", "--preset", "shared"]),
    )


def _compare_executors(inputs: Inputs, spec: ExperimentSpec, arguments: Sequence[str]) -> list[Row]:
    """Run `rcnn ARGUMENTS` on threads and on Dask, each from an empty cache."""
    with tempfile.TemporaryDirectory(dir=inputs.directory) as directory:
        local_spec = replace(spec, cache=Path(directory, "local"))
        dask_spec = replace(spec, cache=Path(directory, "dask"))
        local = measure_command(f"{spec.jobs} threads", local_spec.create_cli_command(*arguments))
        with start_local_cluster(Path(directory), worker_count=spec.jobs) as address:
            command = dask_spec.create_cli_command(*arguments, "--scheduler", address)
            dask = measure_command(f"{spec.jobs} new workers", command)
        is_identical = _list_artifact_names(local_spec.cache) == _list_artifact_names(dask_spec.cache)
    overhead = dask.seconds / local.seconds - 1
    targets = {f"under {MAX_OVERHEAD:.0%}": overhead < MAX_OVERHEAD, "same bytes": is_identical}
    return [Row(local), Row(dask, role="command", result=f"overhead {overhead:+.1%}", targets=targets)]


def _list_artifact_names(cache_directory: Path) -> set[str]:
    """Return the artifacts' file names, which include the digest of their content."""
    return {path.name for path in cache_directory.glob("*/??/*.h5")}


@contextmanager
def start_local_cluster(directory: Path, *, worker_count: int) -> Iterator[str]:
    """Yield the address of a scheduler whose workers have one thread each, and have not imported rcnn."""
    from distributed import Client

    scheduler_path = directory / "scheduler.json"
    with ExitStack() as processes:

        def start_process(subcommand: str, *options: str) -> None:
            command = [sys.executable, "-m", "dask", subcommand, "--scheduler-file", scheduler_path]
            process = subprocess.Popen([*command, *LOOPBACK_OPTIONS, *options], stderr=subprocess.DEVNULL)
            processes.enter_context(process)
            processes.callback(process.terminate)

        start_process("scheduler", "--port", "0")
        start_process("worker", "--nworkers", str(worker_count), "--nthreads", "1")
        with Client(scheduler_file=str(scheduler_path), set_as_default=False) as client:
            client.wait_for_workers(worker_count, timeout=60)
        time.sleep(1)
        yield json.loads(scheduler_path.read_text())["address"]
