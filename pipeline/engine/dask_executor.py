"""Building a step's artifacts on the workers of a Dask cluster."""

import json
import logging
import os
import pickle
import queue
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcnn.engine import dask_worker
from rcnn.engine.context import ShardFunction, ShardMapper, StepContext
from rcnn.engine.executor import Executor
from rcnn.engine.paused_workers import PausedWorkerMonitor
from rcnn.engine.request import StepRequest
from rcnn.files import digest_bytes, write_atomic
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import share_context
from rcnn.store.artifacts import Artifact, ArtifactStore

if TYPE_CHECKING:
    from tqdm import tqdm

try:
    import distributed
except ModuleNotFoundError:
    raise RcnnError(
        "--scheduler needs Dask. In a checkout, install it with: pip install '.[cluster]'"
    ) from None

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10
# The workers' status is checked whenever no task has finished for this long.
POLL_INTERVAL_SECONDS = 5.0
# A task costs Dask milliseconds, so it holds several images; fewer near the end, so that all end together.
MAX_IMAGES_PER_TASK = 16
MIN_TASKS_PER_THREAD = 3
_VERSION_ADVICE = "Install the same one on every machine."
_RESUME_ADVICE = "Finished work is kept, and the same command resumes."


class DaskExecutor(Executor):
    """Sends per-image work and shards to the workers. Everything else runs in this process."""

    def __init__(self, store: ArtifactStore, address: str, *, device: str, jobs: int | None) -> None:
        """`address` is the scheduler's, or the JSON file that `dask scheduler --scheduler-file` wrote."""
        super().__init__(store, device=device, jobs=jobs)
        self.accelerators.insert(0, "the cluster")
        self._address = _read_address(address) if address.lower().endswith(".json") else address.strip()
        self._worker_device = device
        with ExitStack() as resources:
            resources.enter_context(_silence_dask_logging())
            try:
                self._client = distributed.Client(
                    self._address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
                )
            except (OSError, ValueError, RuntimeError) as error:
                reason = str(error).rstrip(".")
                raise RcnnError(f"There is no Dask scheduler at {self._address}: {reason}.") from None
            resources.callback(self._client.close)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _build_per_image(
        self, request: StepRequest, indices: list[int], progress: "tqdm"
    ) -> Generator[Artifact]:
        thread_count = sum(self._get_thread_counts())
        reference = self._publish_request(request, jobs=max(1, thread_count // len(indices)))
        calls = [(reference, batch) for batch in split_into_batches(indices, thread_count)]
        with closing(self._run_tasks(dask_worker.build_per_image, calls)) as results:
            for _, artifacts in results:
                yield from (self.store.register(request.step.kind, artifact) for artifact in artifacts)

    def _get_shard_mapper(self, request: StepRequest) -> ShardMapper:
        return partial(self._map_shards, request)

    def _map_shards(
        self, request: StepRequest, context: StepContext, function: ShardFunction, items: Sequence[Any]
    ) -> list[Any]:
        """Run one shard per worker, because a shard reads the images once for all of its items."""
        thread_counts = self._get_thread_counts()
        shard_count = min(len(thread_counts), len(items))
        reference = self._publish_request(request, jobs=sum(thread_counts) // shard_count)
        bounds = [len(items) * index // shard_count for index in range(shard_count + 1)]
        calls = [(reference, function, items[start:stop]) for start, stop in pairwise(bounds)]
        context.progress.total = shard_count
        results = {}
        for index, result in self._run_tasks(dask_worker.run_shard, calls):
            results[index] = result
            context.progress.update()
        return [results[index] for index in range(shard_count)]

    def _get_thread_counts(self) -> list[int]:
        """Return each worker's thread count, after waiting for the first worker."""
        with self._translate_errors():
            while not (thread_counts := self._client.nthreads()):
                logger.info(f"Waiting for a worker to join {self._address}")
                self._client.wait_for_workers(1)
        return list(thread_counts.values())

    def _publish_request(self, request: StepRequest, *, jobs: int) -> dask_worker.TaskReference:
        """Write the request to the cache, and check that every worker can serve it."""
        if request.weights_digest:  # A worker has another working directory.
            backbone = request.settings.backbone
            backbone = replace(backbone, weights=os.path.abspath(backbone.weights))
            request = replace(request, settings=replace(request.settings, backbone=backbone))
        content = pickle.dumps(request)
        digest = digest_bytes(content)
        path = request.scratch_directory / f"{digest}.request"
        write_atomic(path, content)
        reference = dask_worker.TaskReference(
            path, digest, dask_worker.digest_package(), self._worker_device, jobs
        )
        with self._translate_errors():
            responses = self._client.run(dask_worker.validate_task, reference, on_error="return")
        for address, response in responses.items():
            if isinstance(response, RcnnError):
                raise response
            # An OSError comes from a worker that has just died, which Dask handles.
            if isinstance(response, Exception) and not isinstance(response, OSError):
                raise RcnnError(
                    f"The worker at {address} cannot run this version of rcnn: {response}. {_VERSION_ADVICE}"
                )
        return reference

    def _run_tasks(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield each call's index and result in order of completion. Dask retries a dead worker's calls."""
        pending: dict[distributed.Future, int] = {}
        finished: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        monitor = PausedWorkerMonitor(self._client)

        def submit_call(index: int) -> None:
            future = self._client.submit(function, *calls[index], priority=-index, pure=False)
            pending[future] = index
            future.add_done_callback(finished.put)

        with self._translate_errors():
            try:
                for index in range(len(calls)):
                    submit_call(index)
                while pending:
                    try:
                        future = finished.get(timeout=POLL_INTERVAL_SECONDS)
                    except queue.Empty:
                        blocked_keys = monitor.find_blocked_tasks()
                        for blocked in [future for future in pending if future.key in blocked_keys]:
                            blocked.cancel()
                            submit_call(pending.pop(blocked))
                        continue
                    if future in pending:
                        result = future.result()
                        yield pending.pop(future), result
            finally:
                if pending and self._client.status == "running":
                    self._client.cancel(list(pending))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker:
            raise RcnnError(
                "Workers died repeatedly on one task, most likely for lack of memory. Give each more "
                f"(--memory-limit) or fewer threads (--nthreads). {_RESUME_ADVICE}"
            ) from None
        except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError):
            raise RcnnError(f"The scheduler at {self._address} is gone. {_RESUME_ADVICE}") from None
        except (ImportError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "deserialization of the task graph" not in str(error):
                raise
            raise RcnnError(
                f"The scheduler or a worker lacks this version of rcnn. {_VERSION_ADVICE}"
            ) from None


def split_into_batches(indices: Sequence[int], thread_count: int) -> Iterator[Sequence[int]]:
    """Yield consecutive batches of `indices`, which shrink towards the end."""
    start = 0
    while (remaining_count := len(indices) - start) > 0:
        size = max(1, min(MAX_IMAGES_PER_TASK, remaining_count // (MIN_TASKS_PER_THREAD * thread_count)))
        yield indices[start : start + size]
        start += size


@share_context
@contextmanager
def _silence_dask_logging() -> Iterator[None]:
    """Each failure that Dask logs is also raised as an exception."""
    with ExitStack() as stack:
        for dask_logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(dask_logger.setLevel, dask_logger.level)
            dask_logger.setLevel(logging.CRITICAL)
        yield


def _read_address(scheduler_file: str) -> str:
    try:
        return str(json.loads(Path(scheduler_file).expanduser().read_bytes())["address"])
    except FileNotFoundError:
        raise RcnnError(f"There is no scheduler file {scheduler_file}. Start the scheduler first.") from None
    except (ValueError, KeyError, TypeError):
        raise RcnnError(
            f"{scheduler_file} is not a scheduler's file, as --scheduler-file writes it."
        ) from None
