"""What a step receives when it runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.store.artifacts import ArtifactStore

if TYPE_CHECKING:
    from tqdm import tqdm

# The artifact paths of each dependency: one per image, or a single one.
type InputPaths = Mapping[str, Sequence[str]]
# A picklable function of a context and a shard of items.
type ShardFunction = Callable[[StepContext, Sequence[Any]], Any]
type ShardMapper = Callable[[StepContext, ShardFunction, Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Checkpoint:
    """The latest saved state of one unfinished artifact."""

    store: ArtifactStore
    key: str
    scratch_directory: Path

    def find_path(self) -> str | None:
        """Return the path of the latest intact checkpoint, if there is one."""
        artifact = self.store.find("checkpoint", self.key)
        return artifact.path if artifact else None

    def save(self, content: bytes) -> None:
        """Write a checkpoint, and then delete the previous one."""
        artifact = self.store.publish("checkpoint", self.key, content, self.scratch_directory)
        self.store.delete("checkpoint", self.key, keep=artifact)

    def delete(self) -> None:
        self.store.delete("checkpoint", self.key)


@dataclass(frozen=True, kw_only=True)
class StepContext:
    # Only the step's `setting_keys` can be read.
    settings: Settings
    samples: Sequence[Sample]
    classes: Sequence[str]
    inputs: InputPaths
    device: str
    # The number of threads for one artifact.
    jobs: int
    progress: "tqdm"
    checkpoint: Checkpoint
    network_cache: dict[Hashable, Any]
    shard_mapper: ShardMapper | None = None

    def get_or_load[Network](self, key: Hashable, load: Callable[[], Network]) -> Network:
        """Return `load()`, or what an earlier step of this run has loaded under `key`."""
        if key not in self.network_cache:
            self.network_cache[key] = load()
        return self.network_cache[key]

    def map_shards[Result](
        self, function: "Callable[[StepContext, Sequence[Any]], Result]", items: Sequence[Any]
    ) -> list[Result]:
        """Return `function(context, shard)` for consecutive shards: one locally, one per worker on Dask."""
        return self.shard_mapper(self, function, items) if self.shard_mapper else [function(self, items)]
