"""Time loading a dataset and a large generated COCO dataset, with headers, and decoding a large JPEG."""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from rcnn.datasets.loader import load_dataset
from scripts.bench.synthetic import COCO_LABELS_PATH, IMAGE_SIZE, format_image_name, write_coco_labels
from scripts.bench.timer import Timer

# File systems limit the number of hard links to one file.
MAX_LINKS_PER_FILE = 10_000
LARGE_JPEG_SIZE = (8660, 5774)


def write_coco_dataset(root: Path, image_count: int) -> None:
    """Write COCO's official layout, with hard links to a few identical images."""
    from PIL import Image

    image_directory = root / "train2017"
    image_directory.mkdir()
    for index in range(image_count):
        path = image_directory / format_image_name(index)
        if index % MAX_LINKS_PER_FILE == 0:
            Image.new("RGB", IMAGE_SIZE, "gray").save(path)
            link_target = path
        else:
            os.link(link_target, path)
    write_coco_labels(root, image_count)


def measure_best_time(function: Callable[[], Any], *, repeat_count: int = 5) -> str:
    """Return the wall time and CPU time of the fastest call, as text."""
    times = []
    for _ in range(repeat_count):
        with Timer() as timer:
            function()
        times.append((timer.seconds, timer.cpu_seconds))
    seconds, cpu_seconds = min(times)
    return f"{seconds:.3f} s, {cpu_seconds:.3f} s of CPU time"


def benchmark_dataset(path: Path) -> Path:
    """Print the loading time of the dataset at `path`, and return the path of its first image."""
    samples = load_dataset(path).samples
    imports = ", ".join(sorted({"numpy", "PIL", "torch"} & sys.modules.keys())) or "no numpy, PIL or torch"
    times = measure_best_time(lambda: load_dataset(path))
    print(f"{path.name}, {len(samples):,} images: {times}; imports {imports}")
    return samples[0].path


def benchmark_large_coco(root: Path, image_count: int) -> None:
    """Generate a COCO dataset in `root`, and print the time and peak memory of loading it."""
    # A child process writes it, so that the peak memory of this one is the loader's.
    writer = get_context("spawn").Process(target=write_coco_dataset, args=(root, image_count))
    writer.start()
    writer.join()
    json_bytes = (root / COCO_LABELS_PATH).stat().st_size
    samples = []
    times = measure_best_time(lambda: samples.extend(load_dataset(root).samples), repeat_count=1)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    box_count = sum(len(sample.objects) for sample in samples)
    print(
        f"COCO, {len(samples):,} images, {box_count:,} boxes, {json_bytes / 1e6:.0f} MB of JSON: {times}; "
        f"peak memory {peak_bytes / 1e6:.0f} MB"
    )


def benchmark_large_jpeg(path: Path, *, tile_path: Path) -> None:
    """Write a JPEG to `path`, and print its decoding times. Tiling a real image gives realistic entropy."""
    import cv2
    import numpy as np

    from rcnn.datasets.images.decoding import read_image

    tile = cv2.imread(str(tile_path))
    width, height = LARGE_JPEG_SIZE
    tile_counts = (height // tile.shape[0] + 1, width // tile.shape[1] + 1, 1)
    cv2.imwrite(str(path), np.tile(tile, tile_counts)[:height, :width], [cv2.IMWRITE_JPEG_QUALITY, 90])
    print(f"JPEG of {width * height / 1e6:.0f} megapixels, {path.stat().st_size / 1e6:.0f} MB")
    decoders = {
        "rcnn": lambda: read_image(path),
        "OpenCV, same output size": lambda: cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_4),
        "OpenCV, full size": lambda: cv2.imread(str(path)),
    }
    for name, decode in decoders.items():
        print(f"  {name}: {measure_best_time(decode)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.bench.datasets", description=__doc__)
    parser.add_argument("data", type=Path, help="dataset path")
    parser.add_argument("--images", type=int, default=100_000, help="size of the generated COCO dataset")
    arguments = parser.parse_args()
    image_path = benchmark_dataset(arguments.data)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_large_coco(Path(directory), arguments.images)
        benchmark_large_jpeg(Path(directory, "large.jpg"), tile_path=image_path)


if __name__ == "__main__":
    main()
