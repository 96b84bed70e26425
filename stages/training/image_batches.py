"""The data loader of Fast R-CNN and the RPN: whole images with their feature maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcnn.stages.backbones.layers import Weights
from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.common.component import name_image_in_errors
from rcnn.stages.common.devices import as_tensor, configure_torch, is_gpu, resolve_device
from rcnn.stages.common.settings import FinetuneSettings
from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.common.threads import Prefetcher
from rcnn.stages.training.randomness import RandomStream, create_generator
from rcnn.stages.training.step_counts import resolve_step_count

# Withheld images occur this many times per epoch once they join the training, to catch up with the others.
WITHHELD_REPEAT_COUNT = 3


@dataclass(frozen=True)
class TrainingImage:
    """A labeled image of `width x height` pixels, which are the unit of all of its boxes.

    `load` returns its stored float32 `(H, W, C)` feature map or, for a `TrainableBackbone`, its uint8 RGB
    pixels at any resolution. `name` is for error messages.
    """

    width: int
    height: int
    ground_truth: GroundTruth
    load: Callable[[], np.ndarray]
    proposals: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.float32))
    name: str = "A training image"

    def mirror_boxes(self) -> "TrainingImage":
        """Return a copy with the boxes of the horizontally mirrored image. `load` is unchanged."""

        def mirror(boxes: np.ndarray) -> np.ndarray:
            x1, y1, x2, y2 = boxes.T
            return np.stack([self.width - x2, y1, self.width - x1, y2], axis=1)

        original = self.ground_truth
        mirrored = replace(original, boxes=mirror(original.boxes), crowd_boxes=mirror(original.crowd_boxes))
        return replace(self, ground_truth=mirrored, proposals=mirror(self.proposals))


class TrainableBackbone(NamedTuple):
    """A backbone that learns after its first `frozen_block_count` blocks. `weights` is not modified."""

    name: str
    weights: Weights
    frozen_block_count: int


# Pairs of an `(H, W, C)` feature map and its image.
ImageBatch = Sequence[tuple[Tensor, TrainingImage]]


class ImageBatches:
    """`batches[step]` is that step's `ImageBatch`. Every epoch has a new random order."""

    def __init__(
        self,
        images: Sequence[TrainingImage],
        settings: FinetuneSettings,
        *,
        batch_size: int,
        backbone: TrainableBackbone | None,
        preprocess: Callable[[np.ndarray, int], np.ndarray],
        device: str,
        withheld_indices: Sequence[int] = (),
        withheld_fraction: float = 0,
    ) -> None:
        """`preprocess(pixels, stride)` returns the input of `backbone`.

        The images at `withheld_indices` are in no batch for the first `withheld_fraction` of the steps.
        """
        step_count = resolve_step_count(settings.steps, len(images), "images" if backbone else "maps")
        self.settings = replace(settings, steps=step_count)
        self.release_step = int(withheld_fraction * step_count)
        self.device = resolve_device(device)
        self._images = images
        self._batch_size = batch_size
        self._preprocess = preprocess
        self._early_indices = np.setdiff1d(np.arange(len(images)), withheld_indices).tolist()
        self._late_indices = [*self._early_indices, *list(withheld_indices) * WITHHELD_REPEAT_COUNT]
        self._prefetcher = Prefetcher[list[tuple[np.ndarray, TrainingImage]]](ahead=is_gpu(self.device))
        self._backbone = None
        self.backbone_parameters = {}
        if backbone:
            self._backbone = create_backbone(backbone.name, backbone.weights, for_maps=True).to(self.device)
            self.backbone_parameters = self._backbone.unfreeze(backbone.frozen_block_count)
        with configure_torch(self.device), torch.no_grad():
            self.channel_count = self.compute_feature_map(images[0]).shape[2]

    def __getitem__(self, step: int) -> ImageBatch:
        batch = self._prefetcher.get(self._load_batch, step)
        return [(self._run_backbone(array, image), image) for array, image in batch]

    def compute_feature_map(self, image: TrainingImage) -> Tensor:
        """Return the `(H, W, C)` feature map of `image` under the current weights."""
        return self._run_backbone(self._load_array(image), image)

    def _load_batch(self, step: int) -> list[tuple[np.ndarray, TrainingImage]]:
        batch = []
        indices = self._early_indices if step < self.release_step else self._late_indices
        for position in range(step * self._batch_size, (step + 1) * self._batch_size):
            epoch, offset = divmod(position, len(indices))
            rng = create_generator(self.settings.seed, RandomStream.IMAGE_ORDER, epoch)
            image = self._images[rng.permutation(indices)[offset]]
            array = self._load_array(image)
            # A flipped stored map differs from the map of the mirrored image, and lowers the accuracy.
            if self._backbone and rng.random(len(indices))[offset] < 0.5:
                array = array[:, ::-1].copy()
                image = image.mirror_boxes()
            batch.append((array, image))
        return batch

    def _load_array(self, image: TrainingImage) -> np.ndarray:
        return self._preprocess(image.load(), self._backbone.stride) if self._backbone else image.load()

    def _run_backbone(self, array: np.ndarray, image: TrainingImage) -> Tensor:
        tensor = as_tensor(array, self.device)
        if not self._backbone:
            return tensor
        with name_image_in_errors(image.name):
            return self._backbone(tensor[None].movedim(3, 1))[0].movedim(0, 2)
