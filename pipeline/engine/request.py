"""A request for one step's artifacts, and the builder that serves it locally or on a Dask worker."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import Checkpoint, ShardMapper, StepContext
from rcnn.engine.step import PerImageStep, Step
from rcnn.stages.common.component import name_image_in_errors
from rcnn.stages.common.errors import RcnnError
from rcnn.store.artifacts import Artifact, ArtifactStore

if TYPE_CHECKING:
    from tqdm import tqdm


@dataclass(frozen=True, kw_only=True)
class StepRequest:
    """Paths, settings, labels and fingerprints. It holds no pixels, features or weights."""

    step: Step
    settings: Settings
    samples: Sequence[Sample]
    classes: Sequence[str]
    inputs: Mapping[str, Sequence[str]]
    keys: Sequence[str]
    # The digests that the keys assume for the images and a weights file. Empty if the step reads none.
    image_digests: Sequence[str]
    weights_digest: str
    cache_directory: Path
    scratch_directory: Path


class ArtifactBuilder:
    """Runs a request's step and publishes its artifacts. Threads may share a builder."""

    def __init__(
        self,
        request: StepRequest,
        store: ArtifactStore,
        *,
        device: str,
        jobs: int,
        progress: "tqdm",
        network_caches: dict[str, dict[Hashable, Any]],
        shard_mapper: ShardMapper | None = None,
    ) -> None:
        self._request = request
        self._store = store
        self.context = StepContext(
            settings=request.settings,
            samples=request.samples,
            classes=request.classes,
            inputs=request.inputs,
            device=device,
            jobs=jobs,
            progress=progress,
            checkpoint=Checkpoint(store, request.keys[0], request.scratch_directory),
            # Keyed by digest, because the weights file may be replaced between two steps.
            network_cache=network_caches.setdefault(request.weights_digest, {}),
            shard_mapper=shard_mapper,
        )

    def build(self) -> Artifact:
        """Run a step that has a single artifact."""
        content = self._request.step.run(self.context)
        artifact = self._publish(0, content, range(len(self._request.samples)))
        self.context.checkpoint.delete()
        return artifact

    def prepare(self) -> Callable[[int], Artifact]:
        """Return a function that builds the artifact of one image index."""
        assert isinstance(self._request.step, PerImageStep)
        process_image = self._request.step.prepare(self.context)

        def build(index: int) -> Artifact:
            with name_image_in_errors(self._request.samples[index].path):
                return self._publish(index, process_image(index), [index])

        return build

    def find_changed_file(self, image_indices: Iterable[int]) -> str | Path | None:
        """Return the weights file or one of these images if its content is not what the keys assume."""
        request = self._request
        expected_digests: dict[str | Path, str] = {}
        if request.weights_digest:
            expected_digests[request.settings.backbone.weights] = request.weights_digest
        if request.image_digests:
            expected_digests |= {
                request.samples[index].path: request.image_digests[index] for index in image_indices
            }
        get_digest = self._store.stat_cache.get_digest
        return next((path for path, digest in expected_digests.items() if get_digest(path) != digest), None)

    def _publish(self, index: int, content: bytes, image_indices: Iterable[int]) -> Artifact:
        # A result must not be stored under the digest that a file had before it was read.
        if path := self.find_changed_file(image_indices):
            raise RcnnError(f"{path} changed during the run. Run the command again.")
        request = self._request
        return self._store.publish(request.step.kind, request.keys[index], content, request.scratch_directory)
