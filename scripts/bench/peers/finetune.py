"""Fine-tuning as a plain PyTorch loop with a DataLoader."""

import math
from collections.abc import Callable, Iterator

import cv2
import numpy as np
import torch
from torch import nn

from rcnn.stages.backbones.layers import CONVOLUTIONS, FC_WIDTH, LAYER_PREFIXES
from rcnn.stages.common.settings import FinetuneSettings
from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.ops.matcher import label_regions
from rcnn.stages.training.crop_batches import ExampleSampler, get_region_indices
from scripts.bench.peers.crops import CROP_SIZE, resize_crops
from scripts.bench.workload import Workload


def load_training_images(workload: Workload) -> Iterator[tuple[np.ndarray, np.ndarray, GroundTruth]]:
    """Yield each image's pixels, its proposals followed by its ground-truth boxes, and its annotations."""
    for image, proposals, truth in zip(
        workload.load_images(), workload.load_proposals(), workload.create_ground_truths(), strict=True
    ):
        yield image, np.concatenate([proposals, truth.boxes]), truth


class CropDataset(torch.utils.data.Dataset):
    """The crops and labels of all steps, in the order in which rcnn samples them."""

    def __init__(self, workload: Workload) -> None:
        settings = workload.settings.finetune
        self._images = [
            (image, boxes, label_regions(boxes, truth, positive_iou=settings.positive_iou))
            for image, boxes, truth in load_training_images(workload)
        ]
        sampler = ExampleSampler((labels for *_, labels in self._images), settings)
        self._examples = np.concatenate([sampler.sample_batch(step) for step in range(settings.steps)])

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        example = self._examples[index]
        image, boxes, labels = self._images[example["image"]]
        region_index = get_region_indices(example, labels)
        crop = torch.from_numpy(resize_crops(image, boxes[[region_index]])[0])
        return crop.flip(2) if example["mirrored"] else crop, labels[region_index]


def setup_pytorch_loop(workload: Workload) -> Callable[[], list[float]]:
    cv2.setNumThreads(1)
    torch.set_num_threads(workload.jobs)
    torch.manual_seed(0)
    settings = workload.settings.finetune
    model = _build_model(workload)
    optimizer = _create_optimizer(model, settings)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, math.ceil(0.75 * settings.steps))
    loader = torch.utils.data.DataLoader(CropDataset(workload), settings.positives + settings.background)
    model(torch.zeros(2, 3, CROP_SIZE, CROP_SIZE)).sum().backward()

    def train() -> list[float]:
        losses = []
        for crops, labels in loader:
            loss = nn.functional.cross_entropy(model(crops), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
        return losses

    return train


def _build_model(workload: Workload) -> nn.Module:
    """Return AlexNet in training mode, with frozen first layers and a new softmax layer."""
    # rcnn's process imports this module too, and torchvision would add to its peak memory.
    from safetensors.torch import load_file

    from scripts.bench.peers.alexnet import create_alexnet

    settings = workload.settings.finetune
    model = create_alexnet(load_file(workload.settings.backbone.weights))
    for layer in list(CONVOLUTIONS)[: settings.frozen]:
        model.get_submodule(LAYER_PREFIXES[layer]).requires_grad_(False)
    softmax = nn.Linear(FC_WIDTH, len(workload.classes) + 1)
    nn.init.normal_(softmax.weight, std=0.01)
    nn.init.zeros_(softmax.bias)
    # torchvision has dropout before fc6 and fc7, and the paper after them.
    model.classifier = nn.Sequential(*model.classifier[1:], nn.Dropout(settings.dropout), softmax)
    return model.train()


def _create_optimizer(model: nn.Module, settings: FinetuneSettings) -> torch.optim.SGD:
    groups = []
    for layer in model.modules():
        rate = settings.rate * (settings.new_layer_rate if layer is model.classifier[-1] else 1)
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
            groups.append({"params": layer.weight, "lr": rate, "weight_decay": settings.weight_decay})
            groups.append({"params": layer.bias, "lr": 2 * rate, "weight_decay": 0})
    return torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
