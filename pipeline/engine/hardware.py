"""Selecting the device and the number of threads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

import cv2
from joblib import cpu_count

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import share_context
from rcnn.stages.common.threads import limit_blas_threads


def resolve_device(name: str) -> str:
    """Resolve `auto` to CUDA if it is available, else to the CPU. An absent named device is an error."""
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise RcnnError(f"There is no device {name!r}. Choose auto, cpu, cuda or mps.")
    # Without a driver, the slow import of torch is unnecessary.
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if name == "cpu" or (name == "auto" and not has_driver):
        return "cpu"
    import torch

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, name).is_available():
        raise RcnnError(f"PyTorch finds no {name} device here. Use --device cpu.")
    return name


def resolve_jobs(jobs: int | None) -> int:
    """Return the thread count: `jobs`, capped at the cores that this process may use, or all of those."""
    if jobs is not None and not (isinstance(jobs, Real) and float(jobs).is_integer()):
        raise RcnnError(f"jobs must be an integer or None, got {jobs!r}.")
    return max(1, min(int(jobs or cpu_count()), cpu_count()))


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit OpenCV and BLAS to one thread, because rcnn's own threads occupy the cores."""
    with _limit_opencv_threads(), limit_blas_threads():
        yield


@share_context
@contextmanager
def _limit_opencv_threads() -> Iterator[None]:
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_thread_count)
