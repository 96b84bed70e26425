"""Subprocesses that are killed, interrupted, out of disk space or concurrent."""

import signal
import sys
import time

import pytest
from experiments import FINETUNE_OPTIONS, parse_executed_steps

from rcnn.stages.training.trainer import Trainer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

DELAY_WRITES = """
import os, time
replace = os.replace
os.replace = lambda source, target: (time.sleep(0.02), replace(source, target))
"""
RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
PAUSE_BEFORE_SVM = """
import os, time
from rcnn.steps.svm import SvmStep
def pause_and_run(step, context, run=SvmStep.run):
    open("paused", "w").close()
    while os.path.exists("paused"):
        time.sleep(0.01)
    return run(step, context)
SvmStep.run = pause_and_run
"""
CHECKPOINT_EVERY_STEP = """
from rcnn.stages import finetune
from rcnn.steps.support import monitor
finetune.FC_WIDTH = 256  # As in the fixture `narrow_fc_layers`.
monitor.CHECKPOINT_INTERVAL_SECONDS = 0
"""


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.003)


def assert_resumes_to_same_bytes(project, expected_project):
    project.train()
    assert project.list_artifacts() == expected_project.list_artifacts()
    assert project.model_path.read_bytes() == expected_project.model_path.read_bytes()


def test_repeatedly_killed_run_resumes_without_rebuilding(untrained_project, trained_project):
    project = untrained_project
    for kind, count in [("proposals", 5), ("pool5", 12), ("svm", 1)]:
        process = project.start_process("train", setup_code=DELAY_WRITES)
        wait_until(lambda kind=kind, count=count: len(project.list_artifacts(kind)) >= count, process)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        assert project.list_artifacts() < trained_project.list_artifacts()
    paths = [project.cache_directory / artifact for artifact in project.list_artifacts()]
    inodes = [path.stat().st_ino for path in paths]
    assert_resumes_to_same_bytes(project, trained_project)
    assert [path.stat().st_ino for path in paths] == inodes
    assert not list(project.cache_directory.glob("ledger/*/running/*"))


def test_sigint_stops_with_a_message_and_the_run_resumes(untrained_project, trained_project):
    process = untrained_project.start_process("train", setup_code=DELAY_WRITES + RESTORE_SIGINT)
    wait_until(lambda: len(untrained_project.list_artifacts("pool5")) >= 3, process)
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1]
    assert process.returncode == 130
    assert "resumes" in stderr
    assert "Traceback" not in stderr
    assert_resumes_to_same_bytes(untrained_project, trained_project)


@pytest.mark.usefixtures("narrow_fc_layers")
def test_killed_finetuning_resumes_from_its_checkpoint_to_the_same_bytes(project, tmp_path, monkeypatch):
    options = (*FINETUNE_OPTIONS, "finetune.steps=4")
    expected_project = project.copy(tmp_path / "uninterrupted")
    expected_project.run("finetune", *options, "--jobs", 1)
    process = project.start_process("finetune", *options, setup_code=DELAY_WRITES + CHECKPOINT_EVERY_STEP)
    checkpoints = set()
    wait_until(
        lambda: checkpoints.update(project.list_artifacts("checkpoint")) or len(checkpoints) >= 3, process
    )
    process.kill()
    process.communicate()
    assert not project.list_artifacts("finetune")

    resumed_steps = []

    def record_step(trainer, run_step=Trainer.run_step):
        resumed_steps.append(len(trainer.losses))
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", record_step)
    project.run("finetune", *options)
    assert resumed_steps in ([2, 3], [3])
    assert project.list_artifacts() == expected_project.list_artifacts()


def test_full_disk_gives_a_message_and_no_partial_file(untrained_project, trained_project):
    [regress_path] = trained_project.cache_directory.glob("regress/??/*.h5")
    max_file_bytes = regress_path.stat().st_size - 1
    limit_file_size = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes},) * 2)"
    process = untrained_project.start_process("train", setup_code=limit_file_size)
    stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "Free some disk" in stderr
    assert "Traceback" not in stderr
    assert untrained_project.list_artifacts() < trained_project.list_artifacts()
    assert not list(untrained_project.directory.rglob("*.partial"))
    assert_resumes_to_same_bytes(untrained_project, trained_project)


def test_concurrent_runs_share_the_cache_and_execute_each_step_once(untrained_project, trained_project):
    processes = [
        untrained_project.start_process("train", "--jobs", jobs, setup_code=DELAY_WRITES) for jobs in (1, 2)
    ]
    steps = [step for process in processes for step in parse_executed_steps(process.communicate()[1])]
    assert [process.returncode for process in processes] == [0, 0]
    assert len(steps) == len(set(steps)) == 9
    assert_resumes_to_same_bytes(untrained_project, trained_project)


def test_clean_refuses_while_a_job_is_running(untrained_project, trained_project):
    pause_path = untrained_project.directory / "paused"
    process = untrained_project.start_process("train", setup_code=PAUSE_BEFORE_SVM)
    wait_until(pause_path.exists, process)
    try:
        stderr = untrained_project.run("clean", "--yes", "--set", "proposals.limit=7", ok=False).stderr
    finally:
        pause_path.unlink()
    process.communicate()
    assert "A job is running" in stderr
    assert process.returncode == 0
    assert untrained_project.list_artifacts() == trained_project.list_artifacts()
