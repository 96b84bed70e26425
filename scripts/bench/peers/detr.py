"""The published `facebook/detr-resnet-50`, which was trained on COCO, at each image's original size."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection

from rcnn.datasets.images.decoding import read_image
from rcnn.datasets.types import Sample
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.structures import Detections

VOC_TO_COCO_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def load_detr(samples: Sequence[Sample], classes: Sequence[str]) -> Callable[[Sample], Detections]:
    """Return a detector of the VOC `classes`. It is not trained on `samples`."""
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    class_indices = [model.config.label2id[VOC_TO_COCO_NAMES.get(name, name)] for name in classes]

    @torch.inference_mode()
    def detect(sample: Sample) -> Detections:
        image = (read_image(sample.path).pixels / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD
        output = model(torch.from_numpy(image).permute(2, 0, 1)[None])
        scores, labels = output.logits[0].softmax(1)[:, class_indices].max(dim=1)
        box_scale = torch.tensor([sample.width, sample.height] * 2)
        boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy") * box_scale
        return Detections(boxes.numpy(), labels.numpy(), scores.double().numpy())

    return detect
