"""The data loader of fine-tuning: random regions from all images, with a fixed fraction of positives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import FinetuneSettings, WarpSettings
from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.common.threads import Prefetcher, thread_map
from rcnn.stages.ops.matcher import BACKGROUND, label_regions
from rcnn.stages.training.randomness import RandomStream, create_generator

# `rank` is the index of a region among the positives, or among the background, of its image.
EXAMPLE_DTYPE = np.dtype([("image", np.int64), ("positive", bool), ("rank", np.int64), ("mirrored", bool)])
# Opening an image costs as much as several examples, so a chunk of steps is loaded at once, image by image.
_MAX_CHUNK_BYTES = 300_000_000
_MAX_CHUNK_STEPS = 32
_EXAMPLES_PER_TASK = 32
# A GPU would mostly wait for image decoding without a cache. This size holds all of VOC 2007.
_IMAGE_CACHE_BYTES = 4_000_000_000


@dataclass(frozen=True)
class RegionSource(ABC):
    """A training image. Its `(n, 4)` `boxes` are the proposals, followed by the ground-truth boxes."""

    boxes: np.ndarray
    ground_truth: GroundTruth

    def count_bytes(self) -> int:
        """Return the memory that this object holds once it has loaded inputs."""
        return self.boxes.nbytes

    @abstractmethod
    def load_inputs(self, examples: np.ndarray, indices: np.ndarray, warp: WarpSettings) -> list[np.ndarray]:
        """Return one input per example. `indices` are the examples' rows in `boxes`."""


class ExampleSampler:
    """Samples uniformly from all positives and from all background, and stores only two counts per image."""

    def __init__(self, labels_per_image: Iterable[np.ndarray], settings: FinetuneSettings) -> None:
        counts = [(np.sum(labels > BACKGROUND), np.sum(labels == BACKGROUND)) for labels in labels_per_image]
        self._positive_offsets, self._background_offsets = np.cumsum([(0, 0), *counts], axis=0).T
        self._settings = settings
        if not self._positive_offsets[-1]:
            raise RcnnError(
                "The training images have no objects to fine-tune on. Check them with `rcnn data`."
            )
        if not self._background_offsets[-1]:
            raise RcnnError(
                "The training images have no background regions to fine-tune on. "
                "Raise proposals.limit or finetune.positive_iou, or add images without objects."
            )

    def sample_batch(self, step: int) -> np.ndarray:
        """Return the `EXAMPLE_DTYPE` examples of `step`: the positives, then the background."""
        settings = self._settings
        rng = create_generator(settings.seed, RandomStream.BATCH, step)
        examples = np.zeros(settings.positives + settings.background, EXAMPLE_DTYPE)
        positives, background = np.split(examples, [settings.positives])
        for group, offsets in (positives, self._positive_offsets), (background, self._background_offsets):
            indices = rng.integers(offsets[-1], size=len(group))
            group["image"] = np.searchsorted(offsets, indices, side="right") - 1
            group["rank"] = indices - offsets[group["image"]]
        positives["positive"] = True
        examples["mirrored"] = rng.random(len(examples)) < 0.5
        return examples


def get_region_indices(examples: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices of one image's `examples` among its regions, which have `labels`."""
    background = np.flatnonzero(labels == BACKGROUND)
    indices = np.concatenate([background, np.flatnonzero(labels > BACKGROUND)])
    return indices[examples["rank"] + len(background) * examples["positive"]]


@dataclass
class CropBatches:
    """`batches[step]` is that step's float32 inputs and int64 labels, valid until the next access.

    `jobs` threads load the inputs and apply `transform`. `prefetch` also caches the decoded images.
    """

    images: Sequence[RegionSource]
    settings: FinetuneSettings
    warp: WarpSettings
    _: KW_ONLY
    withheld_indices: Sequence[int] = ()
    transform: Callable[[np.ndarray], np.ndarray] | None = None
    jobs: int = 1
    prefetch: bool = False

    def __post_init__(self) -> None:
        self._image_indices = np.setdiff1d(np.arange(len(self.images)), self.withheld_indices).tolist()
        self._cache: dict[int, tuple[RegionSource, np.ndarray]] = {}
        self._free_cache_bytes = _IMAGE_CACHE_BYTES if self.prefetch else 0
        labels = (self._label(self.images[index]) for index in self._image_indices)
        self._sampler = ExampleSampler(labels, self.settings)

        self.batch_size = self.settings.positives + self.settings.background
        [self.example_input], _ = self._load_examples(self._sampler.sample_batch(0)[:1])
        max_steps = _MAX_CHUNK_BYTES // (self.batch_size * self.example_input.nbytes)
        self._chunk_steps = max(1, min(max_steps, _MAX_CHUNK_STEPS))
        # With `prefetch`, the next chunk is loaded into one buffer while the other is read.
        buffer_shape = (self._chunk_steps * self.batch_size, *self.example_input.shape)
        self._buffers = np.empty((2 if self.prefetch else 1, *buffer_shape), np.float32)
        self._chunks = Prefetcher[tuple[np.ndarray, np.ndarray]](ahead=self.prefetch)

    def __getitem__(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        chunk, index = divmod(step, self._chunk_steps)
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        inputs, labels = self._chunks.get(self._load_chunk, chunk)
        return inputs[rows], labels[rows]

    def _load_chunk(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        steps = range(chunk * self._chunk_steps, (chunk + 1) * self._chunk_steps)
        if (last_step := (self.settings.steps or 0) - 1) in steps:
            steps = range(steps.start, last_step + 1)
        examples = np.concatenate([self._sampler.sample_batch(step) for step in steps])
        inputs = self._buffers[chunk % len(self._buffers)]
        labels = np.empty(len(examples), np.int64)

        def load_rows(rows: np.ndarray) -> None:
            inputs[rows], labels[rows] = self._load_examples(examples[rows])

        order = np.argsort(examples["image"], kind="stable")
        tasks = np.array_split(order, math.ceil(len(order) / _EXAMPLES_PER_TASK))
        list(thread_map(load_rows, tasks, self.jobs))
        return inputs, labels

    def _load_examples(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and labels of `examples`, which are sorted by image."""
        inputs = []
        labels = []
        for position in np.unique(examples["image"]).tolist():
            image, region_labels = self._open_image(self._image_indices[position])
            image_examples = examples[examples["image"] == position]
            indices = get_region_indices(image_examples, region_labels)
            inputs += image.load_inputs(image_examples, indices, self.warp)
            labels.append(region_labels[indices])
        batch = np.stack(inputs)
        return self.transform(batch) if self.transform else batch, np.concatenate(labels)

    def _open_image(self, index: int) -> tuple[RegionSource, np.ndarray]:
        if index in self._cache:
            return self._cache[index]
        image = self.images[index]
        labels = self._label(image)
        if self._free_cache_bytes > 0:
            self._free_cache_bytes -= image.count_bytes() + labels.nbytes
            self._cache[index] = image, labels
        return image, labels

    def _label(self, image: RegionSource) -> np.ndarray:
        return label_regions(image.boxes, image.ground_truth, positive_iou=self.settings.positive_iou)
