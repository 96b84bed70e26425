"""R-CNN on one image with OpenCV's search and batched PyTorch. Prints the proposal and detection counts.

python -m scripts.bench.peers.detect IMAGE MODEL PROPOSAL_LIMIT
"""

import sys

import cv2
import torch
from safetensors.torch import load_file
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image

from scripts.bench.peers.alexnet import create_alexnet
from scripts.bench.peers.crops import iterate_crop_batches
from scripts.bench.peers.search import compute_opencv_proposals

SCORE_THRESHOLD = -1
NMS_IOU_THRESHOLD = 0.3


@torch.inference_mode()
def main(image_path: str, model_path: str, proposal_limit: int) -> None:
    arrays = load_file(model_path)
    network = create_alexnet({key.removeprefix("network/"): value for key, value in arrays.items()})
    image = cv2.cvtColor(cv2.imread(image_path), cv2.COLOR_BGR2RGB)
    proposals = compute_opencv_proposals(image)[:proposal_limit]

    cv2.setNumThreads(1)
    batches = map(torch.from_numpy, iterate_crop_batches(image, proposals))
    pool5 = torch.cat([network.features(crops).flatten(1) for crops in batches])
    scores = network.classifier(pool5) @ arrays["classifier/weights"].T + arrays["classifier/bias"]
    deltas = torch.einsum("nd,ckd->nck", pool5, arrays["regressor/weights"]) + arrays["regressor/bias"]

    centers, sizes = box_convert(torch.from_numpy(proposals), "xyxy", "cxcywh")[:, None].split(2, dim=2)
    decoded = torch.cat([centers + deltas[..., :2] * sizes, sizes * deltas[..., 2:].exp()], dim=2)
    boxes = clip_boxes_to_image(box_convert(decoded.flatten(0, 1), "cxcywh", "xyxy"), image.shape[:2])
    regions, labels = torch.nonzero(scores > SCORE_THRESHOLD, as_tuple=True)
    candidate_boxes = boxes[regions * scores.shape[1] + labels]
    keep = batched_nms(candidate_boxes, scores[regions, labels], labels, NMS_IOU_THRESHOLD)
    print(len(proposals), len(keep))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
