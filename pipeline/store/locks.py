"""Locks between the processes that share a cache. The operating system releases a dead process's locks."""

import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rcnn.store.run_history import RunHistory

logger = logging.getLogger(__name__)


@contextmanager
def hold_lock(history: RunHistory, name: str = "ledger", *, wait_message: str = "") -> Iterator[None]:
    """Hold a lock across all runs on the cache. The default one blocks jobs from claiming artifacts."""
    from filelock import FileLock, Timeout  # `rcnn status` takes no lock, and saves this import.

    lock = FileLock(history.root / "locks" / name)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if wait_message:
            logger.info(wait_message)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def register_job(history: RunHistory) -> Iterator[Path]:
    """Mark this process as working on the dataset, and yield its scratch directory."""
    from filelock import FileLock

    scratch_directory = history.directory / "running" / uuid.uuid4().hex
    liveness_lock = FileLock(scratch_directory / "alive")
    with hold_lock(history):
        count_running_jobs(history)
        scratch_directory.mkdir(parents=True)
        liveness_lock.acquire()
    try:
        yield scratch_directory
    finally:
        liveness_lock.release()
        shutil.rmtree(scratch_directory, ignore_errors=True)


def count_running_jobs(history: RunHistory) -> int:
    """Count the dataset's jobs, and delete killed jobs' scratch directories. Hold the default lock."""
    from filelock import FileLock, Timeout

    job_count = 0
    for scratch_directory in history.directory.glob("running/*"):
        try:
            with suppress(FileNotFoundError), FileLock(scratch_directory / "alive", blocking=False):
                pass
            shutil.rmtree(scratch_directory, ignore_errors=True)
        except Timeout:
            job_count += 1
    return job_count
