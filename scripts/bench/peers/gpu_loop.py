"""pool5 from JPEG to HDF5 in a plain PyTorch loop, which crops on the device and compresses nothing."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.ops import roi_align

from scripts.bench.peers.crops import BATCH_SIZE, CONTEXT_PADDING, CROP_SIZE, IMAGENET_MEAN, IMAGENET_STD


def create_pool5_loop(
    weights: Mapping[str, np.ndarray], output_directory: Path, *, device: str
) -> Callable[[Sequence[Path], Sequence[str]], list[str]]:
    """Return a function that writes float16 pool5 per image and proposal file, and returns the paths.

    It runs with PyTorch's default precision, which allows TF32 convolutions on CUDA.
    """
    model = torchvision.models.alexnet().features
    model.load_state_dict({key: torch.tensor(weights[f"features.{key}"]) for key in model.state_dict()})
    model = model.to(device).eval()
    mean = torch.tensor(IMAGENET_MEAN, device=device)
    std = torch.tensor(IMAGENET_STD, device=device)

    @torch.inference_mode()
    def process_image(image_path: Path, proposal_path: str) -> str:
        pixels = torch.from_numpy(np.array(Image.open(image_path))).to(device)
        image = (pixels.permute(2, 0, 1)[None] / 255 - mean) / std
        with h5py.File(proposal_path) as file:
            boxes = torch.from_numpy(file["boxes"][()]).to(device)
        margins = (boxes[:, 2:] - boxes[:, :2]) * CONTEXT_PADDING / (CROP_SIZE - 2 * CONTEXT_PADDING)
        windows = boxes + torch.hstack([-margins, margins])
        features = [
            model(roi_align(image, [batch], CROP_SIZE, sampling_ratio=1, aligned=True))
            for batch in windows.split(BATCH_SIZE)
        ]
        output_path = output_directory / f"{image_path.stem}.h5"
        with h5py.File(output_path, "w") as file:
            file["pool5"] = torch.cat(features).flatten(1).half().cpu().numpy()
        return str(output_path)

    return lambda image_paths, proposal_paths: list(map(process_image, image_paths, proposal_paths))
