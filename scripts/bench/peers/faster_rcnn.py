"""torchvision's Faster R-CNN, trained for a given time on ImageNet's ResNet-18 or on a frozen DINOv2."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
import timm
import torch
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.ops import FrozenBatchNorm2d

from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.images.decoding import read_image
from rcnn.datasets.types import Sample
from rcnn.stages.backbones.spec import DINOV2
from rcnn.stages.common.structures import Detections

# The region counts of rcnn's `faster`. torchvision's defaults are slower on a CPU.
MODEL_OPTIONS = {
    "rpn_pre_nms_top_n_train": 12000,
    "rpn_post_nms_top_n_train": 2000,
    "rpn_pre_nms_top_n_test": 6000,
    "rpn_post_nms_top_n_test": 300,
    "box_batch_size_per_image": 64,
    "box_score_thresh": 0.001,
}
WARMUP_STEPS = 50
DINOV2_STRIDE = 14

# Maps the number of classes to a model and its learning rate.
type ModelBuilder = Callable[[int], tuple[FasterRCNN, float]]


def build_resnet18_model(class_count: int) -> tuple[FasterRCNN, float]:
    """Return a model with a ResNet-18 FPN backbone, and its learning rate."""
    resnet = resnet18(norm_layer=FrozenBatchNorm2d)
    resnet.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    backbone = _resnet_fpn_extractor(resnet, trainable_layers=3)
    return FasterRCNN(backbone, class_count + 1, min_size=375, max_size=625, **MODEL_OPTIONS), 2e-4


class _FrozenDinov2(torch.nn.Module):
    out_channels = 384

    def __init__(self) -> None:
        super().__init__()
        self.model = timm.create_model(DINOV2.removeprefix("timm/"), pretrained=True, dynamic_img_size=True)
        self.requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.forward_intermediates(images, 1, norm=True, intermediates_only=True)[0].contiguous()


def build_dinov2_model(class_count: int) -> tuple[FasterRCNN, float]:
    """Return a model with a frozen DINOv2 backbone, and its learning rate."""
    model = FasterRCNN(
        _FrozenDinov2(),
        class_count + 1,
        rpn_anchor_generator=AnchorGenerator(((48, 112, 240),), ((0.5, 1.0, 2.0),)),
        min_size=448,
        max_size=504,
        size_divisible=DINOV2_STRIDE,
        **MODEL_OPTIONS,
    )
    # Otherwise torchvision infers the scale, and rounds it to a power of two.
    roi_pool = model.roi_heads.box_roi_pool
    roi_pool.scales = [1 / DINOV2_STRIDE]
    roi_pool.map_levels = lambda boxes: None
    return model, 3e-4


def train_faster_rcnn(
    samples: Sequence[Sample], classes: Sequence[str], *, build_model: ModelBuilder, seconds: float
) -> Callable[[Sample], Detections]:
    """Train with AdamW on one randomly flipped image per step, and return the detector.

    The learning rate decays linearly with the elapsed time, and reaches zero after `seconds`.
    """
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model, learning_rate = build_model(len(classes))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)
    start_time = time.perf_counter()
    indices = itertools.chain.from_iterable(random.permutation(len(samples)) for _ in itertools.count())
    for step, index in enumerate(indices):
        remaining_fraction = 1 - (time.perf_counter() - start_time) / seconds
        if remaining_fraction <= 0:
            break
        image = _load_image(samples[index])
        truth = create_ground_truth(samples[index], classes)
        boxes = torch.from_numpy(truth.boxes)
        if random.random() < 0.5:
            image = image.flip(2)
            boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        optimizer.param_groups[0]["lr"] = learning_rate * remaining_fraction * warmup
        optimizer.zero_grad()
        losses = model([image], [{"boxes": boxes, "labels": torch.from_numpy(truth.labels + 1)}])
        sum(losses.values()).backward()
        optimizer.step()
    model.eval()

    @torch.inference_mode()
    def detect(sample: Sample) -> Detections:
        [output] = model([_load_image(sample)])
        return Detections(
            output["boxes"].numpy(), output["labels"].numpy() - 1, output["scores"].double().numpy()
        )

    return detect


def _load_image(sample: Sample) -> torch.Tensor:
    return torch.from_numpy(read_image(sample.path).pixels).permute(2, 0, 1) / 255
