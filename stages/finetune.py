"""Fine-tuning: train the pretrained network to classify warped regions into N classes and background.

1. Replace ImageNet's classifier by a new (N + 1)-way softmax layer.
2. Label a region with the class of an object that it overlaps by `positive_iou`, and else as background.
3. Minimize the cross-entropy of batches of 32 positives and 96 background regions, mirrored at random.

The first `finetune.frozen` blocks do not change. Where possible they run in the data loader, and with all
blocks frozen the inputs are stored pool5 features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from rcnn.stages.backbones.base import Backbone
from rcnn.stages.backbones.fully_connected import ArrayLinear, FullyConnectedLayers, initialize_linear
from rcnn.stages.backbones.layers import (
    CONVOLUTIONS,
    FC_LAYERS,
    FC_WIDTH,
    SOFTMAX,
    Weights,
    get_layer_arrays,
    get_layer_keys,
    require_layers,
    select_convolution_weights,
)
from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.backbones.spec import BLOCK_COUNT, get_backbone_spec, list_missing_layers, load_network
from rcnn.stages.backbones.weights import initialize_kaiming
from rcnn.stages.common.devices import as_tensor, is_gpu, limit_torch_threads, resolve_device
from rcnn.stages.common.settings import BackboneSettings, FinetuneSettings, WarpSettings
from rcnn.stages.common.structures import RegionFeatures
from rcnn.stages.kernels.winograd_training import replace_layers_with_kernels
from rcnn.stages.training.crop_batches import CropBatches, RegionSource
from rcnn.stages.training.monitor import TrainingMonitor, TrainingResult
from rcnn.stages.training.randomness import RandomStream, apply_dropout, create_generator
from rcnn.stages.training.step_counts import resolve_step_count
from rcnn.stages.training.trainer import Trainer
from rcnn.stages.warp import ImagePyramid, warp_regions

SOFTMAX_INIT_STD = 0.01
# The paper's rate suits pretrained layers. A layer that the weights lack learns this many times as fast.
MISSING_LAYER_RATE_FACTOR = 5.0
# pool5 is large and non-negative, so a new fc6 and fc7 at Kaiming's full scale make training overshoot.
FC_INIT_GAIN = 0.4


@dataclass(frozen=True)
class CropSource(RegionSource):
    """Warps crops. `boxes` and `ground_truth` are in pixels of the uint8 RGB `load_image()`."""

    load_image: Callable[[], np.ndarray]

    @cached_property
    def _pyramid(self) -> ImagePyramid:
        return ImagePyramid(self.load_image())

    def count_bytes(self) -> int:
        """Return the size of the boxes and the decoded image."""
        return self.boxes.nbytes + self._pyramid.image.nbytes

    def load_inputs(self, examples: np.ndarray, indices: np.ndarray, warp: WarpSettings) -> list[np.ndarray]:
        """Return one `(size, size, 3)` crop per example."""
        return [
            warp_regions(self._pyramid, box[None], warp, mirrored=mirrored)[0]
            for box, mirrored in zip(self.boxes[indices], examples["mirrored"], strict=True)
        ]


@dataclass(frozen=True)
class Pool5Source(RegionSource):
    """Reads stored pool5 features, for a fully frozen backbone.

    `mirrored_positives` has one row per positive region, in order. Background is abundant, and not mirrored.
    """

    features: RegionFeatures
    mirrored_positives: RegionFeatures

    def load_inputs(self, examples: np.ndarray, indices: np.ndarray, warp: WarpSettings) -> list[np.ndarray]:
        """Return one pool5 vector per example."""
        mirror_mask = examples["mirrored"] & examples["positive"]
        originals = iter(self.features.read_rows(indices[~mirror_mask]))
        ranks = examples["rank"][mirror_mask]
        mirrors = iter(self.mirrored_positives.read_rows(ranks) if len(ranks) else ())
        return [next(mirrors if is_mirrored else originals) for is_mirrored in mirror_mask]


class RegionClassifier(nn.Module):
    """The trainable `blocks` of the backbone, if any, then fc6, fc7 and the softmax layer."""

    def __init__(self, blocks: Backbone | None, weights: Weights) -> None:
        super().__init__()
        self.blocks = blocks
        self.fc_layers = FullyConnectedLayers(weights)
        self.softmax = ArrayLinear(weights, SOFTMAX)

    def forward(self, inputs: Tensor, dropout: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the `(n, N + 1)` logits of `(n, H, W, C)` inputs or, without `blocks`, of pool5 vectors."""
        pool5 = self.blocks.compute_pool5(inputs.movedim(3, 1)) if self.blocks else inputs
        return self.softmax(self.fc_layers(pool5, dropout=dropout))

    def unfreeze(self, frozen_block_count: int) -> dict[str, nn.Parameter]:
        """Return the trainable parameters, under the keys of a weights file."""
        parameters = self.blocks.unfreeze(frozen_block_count) if self.blocks else {}
        for layer, module in (*self.fc_layers.items(), (SOFTMAX, self.softmax)):
            parameters.update(zip(get_layer_keys(layer), module.parameters(), strict=True))
        return parameters


def finetune_network(
    images: Sequence[RegionSource],
    weights: Weights,
    settings: FinetuneSettings,
    backbone: BackboneSettings,
    warp: WarpSettings,
    *,
    class_count: int,
    calibration_indices: Sequence[int] = (),
    device: str = "cpu",
    jobs: int = 1,
    monitor: TrainingMonitor | None = None,
) -> TrainingResult:
    """Fine-tune a copy of `weights`, and return the layers that changed as the part "weights".

    `images` are `Pool5Source`s if all blocks are frozen, and else `CropSource`s. Those at
    `calibration_indices` are withheld, so that they can calibrate the classifier. Layers that `weights`
    lacks are initialized at random. With AlexNet or stored pool5, the result is independent of `jobs`.
    """
    settings = replace(settings, steps=resolve_step_count(settings.steps, len(images), "crops"))
    torch_device = resolve_device(device)
    rng = create_generator(settings.seed, RandomStream.INITIALIZATION)
    missing_layers = list_missing_layers(backbone.name, weights)
    frozen_layers = list(CONVOLUTIONS)[: settings.frozen]
    require_layers(weights, [layer for layer in frozen_layers if layer in missing_layers])
    # Missing convolutions start at random. fc6 and fc7 follow once the length of pool5 is known.
    for layer in missing_layers:
        if layer in CONVOLUTIONS:
            weights = weights | initialize_kaiming(layer, CONVOLUTIONS[layer].weight_shape, rng)

    # The data loader runs the blocks before `first_block`, and the model those from it on.
    is_split = settings.frozen == BLOCK_COUNT or get_backbone_spec(backbone.name).is_splittable
    first_block = settings.frozen if is_split else 0
    blocks = run_frozen_blocks = None
    if first_block < BLOCK_COUNT:
        blocks = create_backbone(backbone.name, weights).select_blocks(first_block)
    if 0 < first_block < BLOCK_COUNT:
        network = load_network("crops", select_convolution_weights(weights), backbone, device=device)
        run_frozen_blocks = partial(network.compute_activations, block_count=first_block)
    batches = CropBatches(
        images,
        settings,
        warp,
        withheld_indices=calibration_indices,
        transform=run_frozen_blocks,
        jobs=jobs,
        prefetch=is_gpu(torch_device),
    )

    weights = _initialize_head(weights, missing_layers, _measure_pool5(blocks, batches), class_count, rng)
    model = RegionClassifier(blocks, weights).to(torch_device)
    if is_split and backbone.engine == "fast" and not is_gpu(torch_device):
        replace_layers_with_kernels(model, jobs=jobs)

    def compute_loss(step: int, examples: slice) -> Tensor:
        inputs, labels = (as_tensor(array[examples], torch_device) for array in batches[step])
        rng = create_generator(settings.seed, RandomStream.DROPOUT, step, examples.start)
        logits = model(inputs, partial(apply_dropout, probability=settings.dropout, rng=rng))
        return functional.cross_entropy(logits, labels)

    rate_factors = dict.fromkeys(get_layer_keys(SOFTMAX), settings.new_layer_rate)
    for layer in missing_layers:
        rate_factors |= dict.fromkeys(get_layer_keys(layer), MISSING_LAYER_RATE_FACTOR)
    trainer = Trainer(
        model.unfreeze(settings.frozen),
        compute_loss,
        settings,
        rate_factors=rate_factors,
        batch_size=batches.batch_size,
        jobs=jobs,
        loss_jobs=1 if is_split else jobs,
        monitor=monitor,
    )
    del weights  # The trainer has copies, and a new fc6 takes 150 MB.
    trainer.train()
    return TrainingResult({"weights": trainer.get_weights()}, np.array(trainer.losses))


@limit_torch_threads(1)
def _measure_pool5(blocks: Backbone | None, batches: CropBatches) -> int:
    """Return the length of pool5, which depends on the architecture and the crop size."""
    example = as_tensor(batches.example_input[None])
    return (blocks.compute_pool5(example.movedim(3, 1)) if blocks else example).shape[1]


def _initialize_head(
    weights: Weights, missing_layers: list[str], pool5_length: int, class_count: int, rng: np.random.Generator
) -> Weights:
    """Return `weights` with a new softmax layer, and with a new fc6 and fc7 if those are missing."""
    width = pool5_length
    for layer in FC_LAYERS["fc7"]:
        if layer in missing_layers:
            weights = weights | initialize_kaiming(layer, (FC_WIDTH, width), rng, gain=FC_INIT_GAIN)
        width = len(get_layer_arrays(weights, layer)[0])
    return weights | initialize_linear(SOFTMAX, (class_count + 1, width), rng, std=SOFTMAX_INIT_STD)
