"""Building a step's artifacts on this machine's threads."""

import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from joblib import Parallel, delayed

from rcnn.engine.context import ShardMapper
from rcnn.engine.hardware import limit_native_threads, resolve_device, resolve_jobs
from rcnn.engine.progress import track_progress
from rcnn.engine.request import ArtifactBuilder, StepRequest
from rcnn.engine.step import PerImageStep
from rcnn.store.artifacts import Artifact, ArtifactStore

if TYPE_CHECKING:
    from tqdm import tqdm


class Executor:
    """Serves the requests of one run, and is closed after it."""

    def __init__(self, store: ArtifactStore, *, device: str, jobs: int | None) -> None:
        self.store = store
        self.device = resolve_device(device)
        self.jobs = resolve_jobs(jobs)
        # What speeds the run up beyond the CPU estimate.
        self.accelerators = [] if self.device == "cpu" else [self.device]
        self._network_caches: dict[str, dict[Hashable, Any]] = {}

    def close(self) -> None:
        self._network_caches.clear()

    def execute(self, request: StepRequest, artifacts: Sequence[Artifact | None]) -> list[Artifact | None]:
        """Return `artifacts`, which has one entry per key of the request, with each None built."""
        with track_progress(request.step.name) as progress, limit_native_threads():
            if not isinstance(request.step, PerImageStep):
                self._network_caches.clear()  # Training needs their memory.
                return [self._create_builder(request, self.jobs, progress).build()]
            # Identical images share a key, and are processed once.
            pending = {request.keys[index]: index for index, artifact in enumerate(artifacts) if not artifact}
            progress.total = len(pending)
            built = {}
            with closing(self._build_per_image(request, list(pending.values()), progress)) as results:
                for artifact in results:
                    built[artifact.key] = artifact
                    progress.update()
        return [artifact or built[key] for artifact, key in zip(artifacts, request.keys, strict=True)]

    def _build_per_image(
        self, request: StepRequest, indices: list[int], progress: "tqdm"
    ) -> Generator[Artifact]:
        # Images run in parallel. If there are fewer than cores, each gets several threads.
        build = self._create_builder(request, max(1, self.jobs // len(indices)), progress).prepare()
        return map_unordered(build, indices, self.jobs)

    def _get_shard_mapper(self, request: StepRequest) -> ShardMapper | None:
        return None

    def _create_builder(self, request: StepRequest, jobs: int, progress: "tqdm") -> ArtifactBuilder:
        return ArtifactBuilder(
            request,
            self.store,
            device=self.device,
            jobs=jobs,
            progress=progress,
            network_caches=self._network_caches,
            shard_mapper=self._get_shard_mapper(request),
        )


def map_unordered[Result](
    function: Callable[[int], Result], indices: Sequence[int], jobs: int
) -> Generator[Result]:
    """Yield `function(index)` in order of completion. After an error or an interrupt, no call keeps running.

    joblib alone abandons its threads. Python freezes those at exit, and hangs if one holds h5py's lock.
    """
    condition = threading.Condition()
    running_indices: set[int] = set()
    is_stopped = False

    def call(index: int) -> Result | None:
        with condition:
            if is_stopped:
                return None
            running_indices.add(index)
        try:
            return function(index)
        finally:
            with condition:
                running_indices.remove(index)
                condition.notify()

    parallel = Parallel(jobs, backend="threading", batch_size=1, return_as="generator_unordered")
    try:
        yield from parallel(map(delayed(call), indices))
    finally:
        with condition:
            is_stopped = True
            condition.wait_for(lambda: not running_indices)
