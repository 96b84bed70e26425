"""fc7 in float32 from batches of `cv2.resize` crops, in PyTorch and in ONNX Runtime.

The functions import their library themselves, so that neither peer's peak memory includes the other library.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from scripts.bench.peers.crops import BATCH_SIZE, CROP_SIZE, iterate_crop_batches
from scripts.bench.workload import Workload

# The features of this many boxes of the first image are compared with torchvision's.
VERIFIED_BOX_COUNT = 32

# Maps `(n, 3, CROP_SIZE, CROP_SIZE)` crops to `(n, 4096)` features.
type Forward = Callable[[np.ndarray], np.ndarray]


def setup_image_loop(
    workload: Workload, compute_fc7: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Callable[[], np.ndarray]:
    """Warm up, and return a function that calls `compute_fc7(image, boxes)` on every image."""
    images = workload.load_images()
    proposals = workload.load_proposals()
    compute_fc7(images[0], proposals[0][:BATCH_SIZE])

    def compute_all_features() -> np.ndarray:
        verified_rows = [
            compute_fc7(image, boxes)[:VERIFIED_BOX_COUNT].copy()
            for image, boxes in zip(images, proposals, strict=True)
        ]
        return verified_rows[0]

    return compute_all_features


def create_pytorch_forward(weights_path: str) -> Forward:
    """Return the forward pass of torchvision's AlexNet."""
    import torch
    from safetensors.torch import load_file

    from scripts.bench.peers.alexnet import create_alexnet

    model = create_alexnet(load_file(weights_path))
    return torch.inference_mode()(lambda crops: model(torch.from_numpy(crops)).numpy())


def setup_pytorch(workload: Workload) -> Callable[[], np.ndarray]:
    import torch

    torch.set_num_threads(workload.jobs)
    return _setup_batches(workload, create_pytorch_forward(workload.settings.backbone.weights))


def export_onnx(weights_path: str) -> None:
    """Write the model file of `setup_onnx_runtime` next to `weights_path`."""
    import torch
    from safetensors.torch import load_file

    from scripts.bench.peers.alexnet import create_alexnet

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            create_alexnet(load_file(weights_path)),
            (torch.zeros(1, 3, CROP_SIZE, CROP_SIZE),),
            _get_onnx_path(weights_path),
            input_names=["crops"],
            dynamic_axes={"crops": {0: "batch"}},
            dynamo=False,
        )


def setup_onnx_runtime(workload: Workload) -> Callable[[], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = workload.jobs
    model_path = _get_onnx_path(workload.settings.backbone.weights)
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    return _setup_batches(workload, lambda crops: session.run(None, {"crops": crops})[0])


def _get_onnx_path(weights_path: str) -> str:
    return str(Path(weights_path).with_suffix(".onnx"))


def _setup_batches(workload: Workload, forward: Forward) -> Callable[[], np.ndarray]:
    def compute_fc7(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        return np.concatenate([forward(crops) for crops in iterate_crop_batches(image, boxes)])

    # OpenCV's threads would compete with those of the network, which spin between batches.
    cv2.setNumThreads(1)
    return setup_image_loop(workload, compute_fc7)
