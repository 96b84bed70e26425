"""A Dask scheduler and its workers as subprocesses, on the loopback interface."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import cloudpickle
import pytest
from distributed import Client, Status, get_worker
from experiments import FINETUNE_OPTIONS, REPOSITORY, parse_executed_steps

from rcnn.engine.dask_executor import DaskExecutor, split_into_batches
from rcnn.engine.dask_worker import claim_gpu
from rcnn.stages.common.errors import RcnnError

# Workers run this first. They log their network loads, and files in their directory inject faults.
PRELOAD_SCRIPT = """
import os, pathlib, time
import rcnn.stages.features as features
import rcnn.store.artifacts as artifacts
from rcnn.stages.backbones.spec import load_network

def log_and_load(*arguments, **options):
    with open(f"loads-{os.getpid()}", "a") as file:
        file.write("x")
    return load_network(*arguments, **options)

def write_or_hang(*arguments, write=artifacts.write_atomic, **options):
    if os.path.exists(f"hang-{os.getpid()}"):
        open("hanging", "w").close()
        time.sleep(600)
    return write(*arguments, **options)

def read_unless_hidden(path, read=pathlib.Path.read_bytes):
    if path.suffix == ".request" and os.path.exists("hide-cache"):
        raise FileNotFoundError(path)
    return read(path)

features.load_network = log_and_load
artifacts.write_atomic = write_or_hang
pathlib.Path.read_bytes = read_unless_hidden
"""
CUSTOM_ESTIMATOR_SOURCE = """
class Squashed(LogisticRegression):
    def decision_function(self, rows):
        return np.arcsinh(super().decision_function(rows))
"""
LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
TIMEOUT_SECONDS = 60


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.scheduler_file = directory / "scheduler.json"
        self.workers = []
        self._processes = []
        (directory / "preload.py").write_text(PRELOAD_SCRIPT)
        self.scheduler = self._start_process("scheduler", "--port", "0")
        wait_until(
            lambda: self.scheduler_file.exists() and self.scheduler_file.read_text().rstrip().endswith("}")
        )
        self.address = json.loads(self.scheduler_file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def add_workers(self, count, *, python_path=None):
        """Start workers, which import rcnn from `python_path` if it is given."""
        options = ["--no-nanny", "--nthreads", "1"]
        if not python_path:
            options += ["--preload", "preload.py"]
        workers = [self._start_process("worker", *options, python_path=python_path) for _ in range(count)]
        self.workers += workers
        self.client.wait_for_workers(len(self.workers), timeout=TIMEOUT_SECONDS)
        return workers

    def kill_worker(self, worker):
        self.workers.remove(worker)
        worker.kill()
        wait_until(lambda: len(self.client.nthreads()) == len(self.workers))

    def create_executor(self):
        return closing(DaskExecutor(None, self.address, device="cpu", jobs=1))

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _start_process(self, role, *options, python_path=None):
        command = [
            sys.executable,
            "-m",
            "dask",
            role,
            *LOOPBACK_OPTIONS,
            "--scheduler-file",
            self.scheduler_file,
        ]
        environment = dict(os.environ)
        if python_path:
            environment["PYTHONPATH"] = str(python_path)
        process = subprocess.Popen(
            [*command, *options], cwd=self.directory, env=environment, stderr=subprocess.DEVNULL
        )
        self._processes.append(process)
        return process


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_failing_stage(project, scheduler):
    """Return the standard error of a run that must fail."""
    return project.run("proposals", "--scheduler", scheduler, ok=False).stderr


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.add_workers(2)
        yield cluster


def test_cluster_run_equals_local_run_and_loads_the_network_once_per_worker(
    cluster, untrained_project, trained_project, monkeypatch
):
    for path in cluster.directory.glob("loads-*"):
        path.unlink()
    # None of the distributable work may run in this process.
    monkeypatch.setattr("rcnn.engine.request.ArtifactBuilder.prepare", None)
    monkeypatch.setattr("rcnn.stages.regress.train_regressor", None)
    monkeypatch.setattr("rcnn.stages.svm.SvmTrainer.train", None)
    untrained_project.train("--scheduler", cluster.address)
    assert untrained_project.list_artifacts() == trained_project.list_artifacts()
    assert untrained_project.model_path.read_bytes() == trained_project.model_path.read_bytes()
    assert {path.read_text() for path in cluster.directory.glob("loads-*")} == {"x"}


@pytest.mark.parametrize("background", ["false", "true"])
def test_sharded_classes_equal_the_local_run(cluster, project, background):
    for index, path in enumerate(project.list_annotation_paths("train*")):
        path.write_text(
            path.read_text().replace("</name>", f"{index}</name>").replace("</name>", "s</name>", 1)
        )
    options = "--set", f"svm.background={background}"
    assert len(project.run_json("evaluate", *options)["classes"]) > 25
    expected = project.list_artifacts()
    for stage in ("svm", "regress", "evaluate"):
        assert project.run_and_list_steps(stage, *options, "--force", "--scheduler", cluster.address) == [
            stage
        ]
    assert project.list_artifacts() == expected


@pytest.mark.usefixtures("narrow_fc_layers")
def test_finetuned_features_equal_the_local_run(cluster, project):
    project.run("features", *FINETUNE_OPTIONS)
    expected = project.list_artifacts()
    steps = project.run_and_list_steps(
        "features", *FINETUNE_OPTIONS, "--force", "--scheduler", cluster.address
    )
    assert "fc-test" in steps
    assert project.list_artifacts() == expected


def test_worker_without_the_cache_is_reported(cluster, untrained_project):
    flag_path = cluster.directory / "hide-cache"
    flag_path.touch()
    try:
        stderr = run_failing_stage(untrained_project, cluster.address)
    finally:
        flag_path.unlink()
    assert f"of {socket.gethostname()}: it cannot read and write the cache" in stderr
    assert not untrained_project.list_artifacts()


def test_worker_with_other_code_is_reported(cluster, untrained_project, tmp_path):
    package = tmp_path / "site" / "rcnn"
    shutil.copytree(REPOSITORY / "pipeline", package)
    shutil.copytree(REPOSITORY / "stages", package / "stages")
    with (package / "stages" / "ops" / "nms.py").open("a") as file:
        file.write("EDITED = True\n")
    [worker] = cluster.add_workers(1, python_path=package.parent)
    try:
        stderr = run_failing_stage(untrained_project, cluster.address)
    finally:
        cluster.kill_worker(worker)
    assert f"worker {worker.pid} of" in stderr
    assert "another version of rcnn's code" in stderr
    assert not untrained_project.list_artifacts()


def test_worker_without_rcnn_is_reported(cluster, untrained_project, tmp_path):
    (tmp_path / "rcnn.py").touch()
    [worker] = cluster.add_workers(1, python_path=tmp_path)
    try:
        stderr = run_failing_stage(untrained_project, cluster.address)
    finally:
        cluster.kill_worker(worker)
    assert "The worker at tcp://127.0.0.1:" in stderr
    assert "cannot run this version of rcnn" in stderr


def test_unreachable_scheduler_is_reported(untrained_project, monkeypatch):
    monkeypatch.setattr("rcnn.engine.dask_executor.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        assert "no Dask scheduler at" in run_failing_stage(untrained_project, address)
        result = untrained_project.run("evaluate", "--model", "voc", "--scheduler", address, ok=False)
        assert "Leave out --scheduler" in result.stderr
    assert "no scheduler file" in run_failing_stage(untrained_project, "missing.json")
    Path("other.json").write_text("{}")
    assert "not a scheduler's file" in run_failing_stage(untrained_project, "other.json")


def test_claim_gpu_assigns_round_robin_and_reuses_a_released_gpu(tmp_path):
    indices, locks = zip(*(claim_gpu(3, tmp_path) for _ in range(4)), strict=True)
    assert indices == (0, 1, 2, 0)
    locks[1].release()
    assert claim_gpu(3, tmp_path)[0] == 1


@pytest.mark.parametrize(("image_count", "thread_count"), [(1, 1), (7, 16), (1000, 2)])
def test_split_into_batches_covers_each_index_once_and_ends_with_single_images(image_count, thread_count):
    batches = list(split_into_batches(range(image_count), thread_count))
    assert [index for batch in batches for index in batch] == list(range(image_count))
    assert max(map(len, batches[-thread_count:])) == 1


def set_worker_status(dask_worker, status_name):
    dask_worker.memory_manager.memory_pause_fraction = False
    dask_worker.status = Status[status_name]


@pytest.fixture
def pause_workers(cluster, monkeypatch):
    monkeypatch.setattr("rcnn.engine.dask_executor.POLL_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("rcnn.engine.paused_workers.PAUSE_TIMEOUT_SECONDS", 0.3)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield lambda addresses: cluster.client.run(set_worker_status, status_name="paused", workers=addresses)
    cluster.client.run(set_worker_status, status_name="running")


def test_run_fails_with_a_message_when_all_workers_stay_paused(cluster, untrained_project, pause_workers):
    addresses = list(cluster.client.nthreads())
    pause_workers(addresses)
    log_level = logging.getLogger("distributed").level
    stderr = run_failing_stage(untrained_project, cluster.address)
    assert all(f"paused the worker at {address}" in stderr for address in addresses)
    assert "higher --memory-limit" in stderr
    assert logging.getLogger("distributed").level == log_level


def test_tasks_queued_on_a_paused_worker_are_resubmitted(cluster, pause_workers):
    paused_address = next(iter(cluster.client.nthreads()))

    def pause_after_task(value):
        if get_worker().address == paused_address:
            get_worker().loop.add_callback(set_worker_status, get_worker(), "paused")
        time.sleep(0.05)
        return value

    with cluster.create_executor() as executor:
        results = dict(executor._run_tasks(pause_after_task, [(index,) for index in range(4)]))
    assert results == {index: index for index in range(4)}


def test_scheduler_failure_during_a_task_is_reported(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        cluster.add_workers(1)
        cluster.client.close()
        with cluster.create_executor() as executor:
            threading.Timer(0.5, cluster.scheduler.kill).start()
            with pytest.raises(RcnnError, match="scheduler at .* is gone"):
                list(executor._run_tasks(time.sleep, [(600,)]))


def test_shared_preset_with_edited_plugins_equals_the_local_run(cluster, shared_project, tmp_path):
    plugin_path = tmp_path / "user_stages.py"
    options = "--plugin", plugin_path, "--set", "proposals.method=grid", "detect.nms_method=center"
    options += "svm.classifier=logistic", "proposals.limit=30"
    source = (REPOSITORY / "examples" / "my_stages.py").read_text()
    source = source.replace("return LogisticRegression", "return Squashed") + CUSTOM_ESTIMATOR_SOURCE
    plugin_path.write_text(source)
    shared_project.run("train", *options, "--force", "--scheduler", cluster.address)
    plugin_path.write_text(source.replace("scores[keep]", "scores[keep] / 2"))
    assert shared_project.run_and_list_steps("train", *options, "--scheduler", cluster.address) == [
        "evaluate"
    ]
    expected = shared_project.list_artifacts()
    shared_project.run("train", *options, "--force")
    assert shared_project.list_artifacts() == expected


def test_tasks_of_a_killed_worker_are_rescheduled(cluster, untrained_project, trained_project):
    # This test is last, because a new worker has to repeat the imports of all others.
    worker = cluster.workers[-1]
    (cluster.directory / f"hang-{worker.pid}").touch()
    process = untrained_project.start_process("train", "--scheduler", cluster.scheduler_file)
    wait_until((cluster.directory / "hanging").exists)
    cluster.kill_worker(worker)
    cluster.add_workers(1)
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert len(parse_executed_steps(stderr)) == 9
    assert untrained_project.list_artifacts() == trained_project.list_artifacts()
