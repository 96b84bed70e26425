"""AlexNet's pool5 from JPEG to HDF5 on a GPU, compared with a plain PyTorch loop. It downloads nothing.

With 300 images it writes up to 15 GB to the temporary directory, most of it the loop's uncompressed features.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from rcnn.config.schema import Settings
from rcnn.datasets.images.decoding import read_image
from rcnn.engine.hardware import limit_native_threads, resolve_jobs
from rcnn.engine.options import ExperimentOptions
from rcnn.engine.session import Session
from rcnn.files import digest_bytes, write_atomic
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.devices import CPU, limit_torch_threads
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.threads import thread_map
from rcnn.stages.ops.quantization import QuantizedFeatures
from rcnn.stages.warp import ImagePyramid, LazyCrops
from rcnn.store.feature_file import StoredFeatures, encode_feature_file
from rcnn.store.hdf5 import read_arrays, read_boxes
from scripts.bench.experiments import find_steps
from scripts.bench.peers.gpu_loop import create_pool5_loop
from scripts.bench.results import format_targets
from scripts.bench.similarity import compute_cosines
from scripts.bench.timer import Timer

IMAGE_SIZE = (500, 375)
GPU_IMAGE_COUNT = 300
CPU_IMAGE_COUNT = 2
TARGET_SPEEDUP = 2
TARGET_H100_CROPS_PER_SECOND = 40_000


class Pool5Run(NamedTuple):
    """A run of rcnn's pool5 step. Each list has one path per image."""

    seconds: float
    settings: Settings
    image_paths: list[Path]
    proposal_paths: list[str]
    feature_paths: list[str]


def write_dataset(directory: Path, *, train_count: int) -> None:
    """Write `train_count` images and one test image of multi-scale noise, with realistic proposal counts."""
    directory.mkdir()
    lines = ["filename,class,x1,y1,x2,y2,split"]
    for index in range(1 + train_count):
        random = np.random.default_rng(index)
        octaves = (random.normal(0, 28, (width * 3 // 4, width, 3)) for width in (4, 12, 36, 108))
        pixels = 120 + sum(
            cv2.resize(octave, IMAGE_SIZE, interpolation=cv2.INTER_CUBIC) for octave in octaves
        )
        cv2.imwrite(str(directory / f"{index}.jpg"), pixels.clip(0, 255).astype(np.uint8))
        lines.append(f"{index}.jpg,object,50,50,200,200,{'train' if index else 'val'}")
    (directory / "labels.csv").write_text("\n".join(lines))


def measure_rcnn(data: Path, *, cache_directory: Path, device: str, weights: str) -> Pool5Run:
    """Time the step `pool5-train` with its checks, fingerprints and writes. The test image is the warm-up."""
    settings = {"backbone.weights": weights, "finetune.steps": 0, "svm.layer": "pool5"}
    if device == "cpu":
        settings["backbone.engine"] = "plain"  # The same tensor code as on a GPU, in float32
    options = ExperimentOptions(
        data=data, settings=settings, cache=cache_directory, device=device, use_project_file=False
    )
    with Session(options) as session:
        step, warmup_step = find_steps(session, ["pool5-train", "pool5-test"])
        session.run_steps([warmup_step, step.dependencies["proposals"]])
        # The step copies its results to the host, so no device synchronization is necessary.
        with Timer() as timer:
            planner = session.run_steps([step])
    return Pool5Run(
        seconds=timer.seconds,
        settings=session.workspace.settings,
        image_paths=[sample.path for sample in session.workspace.get_samples(step.split)],
        proposal_paths=planner.get_input_paths(step)["proposals"],
        feature_paths=planner.states[step].paths,
    )


def measure_loop(run: Pool5Run, *, output_directory: Path, device: str) -> tuple[float, float]:
    """Return the loop's seconds, and the median cosine between its features and rcnn's in the first image."""
    loop = create_pool5_loop(load_weights(run.settings.backbone), output_directory, device=device)
    if device != "cpu":
        loop(run.image_paths[:1], run.proposal_paths[:1])
    with Timer() as timer:
        output_paths = loop(run.image_paths, run.proposal_paths)
    expected = read_arrays(output_paths[0])["pool5"]
    actual = StoredFeatures(run.feature_paths[0], "pool5").quantized.read_rows(slice(None))
    return timer.seconds, float(np.median(compute_cosines(actual, expected)))


def measure_host_work(run: Pool5Run, *, output_directory: Path, jobs: int) -> float:
    """Return the seconds of the step's CPU work: decoding, sampling grids, compression, hashing, writing."""
    features = StoredFeatures(run.feature_paths[0], "pool5").quantized

    def process_image(index: int) -> None:
        boxes = read_boxes(run.proposal_paths[index])
        image = read_image(run.image_paths[index]).pixels
        with limit_torch_threads(1):
            LazyCrops(ImagePyramid(image), boxes, run.settings.warp).to_device(CPU)
        # The first image's features substitute for the network's output.
        rows = np.arange(len(boxes)) % len(features)
        pool5 = QuantizedFeatures(features.codes[rows], features.scale[rows])
        content = encode_feature_file("pool5", boxes, pool5)
        write_atomic(output_directory / digest_bytes(content), content)

    with limit_native_threads(), Timer() as timer:
        list(thread_map(process_image, range(len(run.image_paths)), jobs))
    return timer.seconds


def run_benchmark(directory: Path, *, device: str, weights: str, image_count: int) -> None:
    """Generate a dataset in `directory`, and print the throughputs."""
    jobs = resolve_jobs(None)
    data = directory / "images"
    write_dataset(data, train_count=image_count)
    run = measure_rcnn(data, cache_directory=directory / "cache", device=device, weights=weights)
    loop_seconds, cosine = measure_loop(run, output_directory=directory, device=device)
    host_seconds = measure_host_work(run, output_directory=directory, jobs=jobs)

    crop_count = sum(len(read_boxes(path)) for path in run.proposal_paths)
    throughput = crop_count / run.seconds
    speedup = loop_seconds / run.seconds
    device_name = torch.cuda.get_device_name() if device == "cuda" else device
    targets = {f"{TARGET_SPEEDUP}x the loop": speedup >= TARGET_SPEEDUP}
    if "H100" in device_name:
        targets[f"{TARGET_H100_CROPS_PER_SECOND:,} crops/s"] = throughput >= TARGET_H100_CROPS_PER_SECOND
    print(f"{device_name}, {jobs} cores, torch {torch.__version__}")
    print(f"{image_count:,} images, {crop_count:,} crops")
    print(f"rcnn                 {throughput:9,.0f} crops/s, {speedup:.1f}x the loop")
    print(
        f"plain PyTorch loop   {crop_count / loop_seconds:9,.0f} crops/s, median cosine to rcnn {cosine:.4f}"
    )
    print(f"rcnn without network {crop_count / host_seconds:9,.0f} crops/s, the limit of these CPU cores")
    print(format_targets(targets) if device == "cuda" else "The targets apply only to CUDA.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.bench.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    parser.add_argument(
        "--images",
        type=int,
        help=f"number of images (default: {GPU_IMAGE_COUNT}, {CPU_IMAGE_COUNT} on a CPU)",
    )
    parser.add_argument(
        "--weights", default="random", help="AlexNet weights file; trained features compress faster"
    )
    arguments = parser.parse_args()
    if arguments.images is not None and arguments.images < 1:
        parser.error(f"--images must be at least 1, got {arguments.images}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device. `--device cpu` runs the same code on the CPU.")
        return
    image_count = arguments.images or (CPU_IMAGE_COUNT if arguments.device == "cpu" else GPU_IMAGE_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(
            Path(directory), device=arguments.device, weights=arguments.weights, image_count=image_count
        )


if __name__ == "__main__":
    try:
        main()
    except RcnnError as error:
        sys.exit(f"Error: {error}")
