"""The functions that run in a Dask worker's process."""

import ctypes
import itertools
import os
import pickle
import platform
import socket
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from tqdm import tqdm

from rcnn.engine.context import ShardFunction
from rcnn.engine.hardware import limit_native_threads, resolve_device, resolve_jobs
from rcnn.engine.request import ArtifactBuilder, StepRequest
from rcnn.files import digest_bytes
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.source_digest import digest_source_files
from rcnn.store.artifacts import Artifact, ArtifactStore
from rcnn.store.fingerprints import get_package_directory
from rcnn.store.stat_cache import StatCache


class TaskReference(NamedTuple):
    """What a task carries to a worker in place of its request."""

    # A pickled `StepRequest` in the cache, which is loaded only if it has `request_digest`.
    request_path: Path
    request_digest: str
    source_digest: str
    # Unresolved: each worker decides what `auto` means for it.
    device: str
    jobs: int


def digest_package() -> str:
    """Return the digest of rcnn's source, which is the same in a checkout and in an installation."""
    return digest_source_files(get_package_directory("rcnn"), get_package_directory("rcnn.stages"))


# Python keeps the modules that it has imported, even if their files change.
_IMPORTED_SOURCE_DIGEST = digest_package()
_SHARED_PATHS_ADVICE = (
    "The cache, the dataset and any weights file must be at the same paths on every machine."
)
# This many runs can share a worker without evicting each other's networks.
_CACHED_RUN_COUNT = 2
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_setup_lock = threading.Lock()
_stat_cache = StatCache()
# Released when the process ends.
_process_resources = ExitStack()


def validate_task(reference: TaskReference) -> None:
    """Raise RcnnError if this worker cannot serve the request."""
    with _add_worker_to_errors(), _setup_lock:
        _get_builder(reference)


def build_per_image(reference: TaskReference, indices: Sequence[int]) -> list[Artifact]:
    """Build the artifacts of these images."""
    with _add_worker_to_errors():
        with _setup_lock:
            build = _get_build_function(reference)
        return list(map(build, indices))


def run_shard(reference: TaskReference, function: ShardFunction, items: Sequence[Any]) -> Any:
    """Return `function(context, items)`."""
    with _add_worker_to_errors():
        with _setup_lock:
            builder = _get_builder(reference)
        return function(builder.context, items)


def claim_gpu(gpu_count: int, lock_directory: Path) -> tuple[int, BaseFileLock]:
    """Return the index of this machine's GPU with the fewest workers, and the lock that holds the claim."""
    for slot in itertools.count():
        lock = FileLock(
            lock_directory / f"gpu-{socket.gethostname()}-{slot}", blocking=False, thread_local=False
        )
        with suppress(Timeout):
            lock.acquire()
            break
    return slot % gpu_count, lock


@contextmanager
def _add_worker_to_errors() -> Iterator[None]:
    try:
        yield
    except RcnnError as error:
        raise RcnnError(f"On the worker {os.getpid()} of {socket.gethostname()}: {error}") from None


@lru_cache(_CACHED_RUN_COUNT)
def _get_build_function(reference: TaskReference) -> Callable[[int], Artifact]:
    return _get_builder(reference).prepare()


@lru_cache(_CACHED_RUN_COUNT)
def _get_builder(reference: TaskReference) -> ArtifactBuilder:
    if not reference.source_digest == _IMPORTED_SOURCE_DIGEST == digest_package():
        raise RcnnError(
            "it runs another version of rcnn's code than this command does. "
            "Install the same one on every machine, and restart the workers after an edit."
        )
    request = _read_request(reference)
    builder = ArtifactBuilder(
        request,
        ArtifactStore(request.cache_directory, _stat_cache),
        device=_claim_device(reference.device, request.cache_directory),
        jobs=resolve_jobs(reference.jobs),
        progress=tqdm(disable=True),
        network_caches=_get_network_caches(request.scratch_directory),
    )
    _configure_process()
    try:
        if path := builder.find_changed_file(range(min(1, len(request.samples)))):
            raise RcnnError(f"{path} is not the file that this command sees there. {_SHARED_PATHS_ADVICE}")
    except OSError as error:
        raise RcnnError(f"it cannot read {error.filename}. {_SHARED_PATHS_ADVICE}") from None
    return builder


def _read_request(reference: TaskReference) -> StepRequest:
    directory = reference.request_path.parent
    with suppress(OSError):
        content = reference.request_path.read_bytes()
        if digest_bytes(content) == reference.request_digest and os.access(directory, os.W_OK):
            return pickle.loads(content)
    raise RcnnError(f"it cannot read and write the cache, at {directory}. {_SHARED_PATHS_ADVICE}")


@lru_cache(_CACHED_RUN_COUNT)
def _get_network_caches(scratch_directory: Path) -> dict[str, dict[Hashable, Any]]:
    """Return the loaded networks of the run that has this scratch directory."""
    return {}


def _configure_process() -> None:
    # The limit is permanent: tasks run concurrently, so none may lift it when it ends.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    _process_resources.enter_context(limit_native_threads())
    # Dask makes malloc return every freed array to the system, which halves the speed of selective search.
    # These are the thresholds that malloc's own dynamic adjustment reaches.
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)


@cache
def _claim_device(name: str, cache_directory: Path) -> str:
    device = resolve_device(name)
    if device != "cuda":
        return device
    import torch

    index, lock = claim_gpu(torch.cuda.device_count(), cache_directory / "ledger" / "locks")
    _process_resources.callback(lock.release)
    return f"cuda:{index}"
