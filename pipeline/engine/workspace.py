"""An experiment's resolved inputs: its settings, dataset and splits, and the cache of its artifacts."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rcnn.config.schema import Settings
from rcnn.datasets.discovery import get_dataset_directory
from rcnn.datasets.images.header import read_header
from rcnn.datasets.paths import make_absolute
from rcnn.datasets.splits import resolve_splits
from rcnn.datasets.types import Sample
from rcnn.engine.auto_settings import resolve_auto_settings
from rcnn.engine.step import SELECTED_SPLIT
from rcnn.files import digest_value
from rcnn.stages.common.errors import RcnnError
from rcnn.store.artifacts import ArtifactStore
from rcnn.store.dataset_cache import load_dataset_cached
from rcnn.store.fingerprints import CodeFingerprints
from rcnn.store.run_history import RunHistory
from rcnn.store.stat_cache import StatCache


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which would traverse a large dataset's millions of objects repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_data_path(settings: Settings) -> Path:
    """Return `data.path`, or raise RcnnError if it is not set or does not exist."""
    path = settings.data.path
    if path is None:
        raise RcnnError(
            "No dataset is selected. Give --data PATH (DATA=PATH with make), or run "
            "`rcnn init --data PATH` once. `make demo` or `rcnn demo` needs no data."
        )
    get_dataset_directory(make_absolute(path))  # Raises if there is no such directory or file.
    return Path(path)


class Workspace:
    """Loads the dataset on construction. Call `stat_cache.save()` afterwards to make the next one fast."""

    @pause_garbage_collection()
    def __init__(self, settings: Settings, cache_directory: Path) -> None:
        data = settings.data
        data_path = get_data_path(settings)
        cache_directory = cache_directory.resolve()
        self.history = RunHistory(cache_directory, data_path.resolve())
        self.stat_cache = StatCache(self.history.directory / "stat-cache")
        self.store = ArtifactStore(cache_directory, self.stat_cache)
        self.code_fingerprints = CodeFingerprints(self.stat_cache)
        self._image_digests: dict[str, str] = {}

        header_namespace = digest_value(self.code_fingerprints.compute([read_header.__module__]))
        self.dataset = load_dataset_cached(
            data_path,
            format=data.format,
            read_header=lambda path: self.stat_cache.get_or_compute(header_namespace, path, read_header),
            cache_path=self.history.directory / "dataset",
            code_fingerprint=self.code_fingerprints.compute([load_dataset_cached.__module__]),
        )
        self.splits = resolve_splits(
            self.dataset,
            train=data.train,
            test=data.test,
            holdout=data.holdout,
            seed=data.seed,
            get_digest=self.get_image_digest,
        )
        self.selected_samples: tuple[Sample, ...] = ()
        self.split_signature = f"{self.splits.train_name} {data.holdout} {data.seed}"
        self.settings = resolve_auto_settings(settings, self.splits.train)
        self.history.create_directory()

    def get_samples(self, split: str) -> Sequence[Sample]:
        """Return the samples of a step's split: "train", "test", "all", "none" or `SELECTED_SPLIT`."""
        if split == SELECTED_SPLIT:
            return self.selected_samples
        if split == "all":
            return self.splits.train + self.splits.test
        return {"train": self.splits.train, "test": self.splits.test, "none": ()}[split]

    def get_image_digest(self, sample: Sample) -> str:
        """Return the digest of an image's content when this workspace first read it."""
        if sample.name not in self._image_digests:
            self._image_digests[sample.name] = self.stat_cache.get_digest(sample.path)
        return self._image_digests[sample.name]

    def get_weights_digest(self) -> str:
        """Return a string that identifies the initial weights by content, wherever their file is."""
        backbone = self.settings.backbone
        if backbone.weights == "pretrained":
            return f"{backbone.name} pretrained"
        if backbone.weights == "random":
            return f"{backbone.name} random {backbone.seed}"
        if not Path(backbone.weights).is_file():
            raise RcnnError(
                f"backbone.weights: there is no file {backbone.weights}. "
                "Give a .safetensors or .pth file, `pretrained` or `random`."
            )
        return self.stat_cache.get_digest(Path(backbone.weights).resolve())
