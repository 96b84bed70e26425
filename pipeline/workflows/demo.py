"""The demo: classic R-CNN on generated scenes, with nothing to download."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.api import Experiment
from rcnn.config.loader import BUNDLED_CONFIG_DIRECTORY
from rcnn.datasets.images.decoding import read_image
from rcnn.datasets.synthetic import write_if_missing, write_scenes
from rcnn.inference.detector import Detector
from rcnn.inference.drawing import draw_detections
from rcnn.reporting.drawing import get_output_paths, save_image
from rcnn.stages.common.errors import RcnnError

DEMO_DIRECTORY = Path("rcnn-demo")
SETTINGS_PATH = DEMO_DIRECTORY / "demo.toml"
OUTPUT_IMAGE_PATH = DEMO_DIRECTORY / "detections.png"
IMAGE_COUNTS = {"train": 90, "val": 30}
_GRID_ROWS = 3
_GRID_COLUMNS = 4


def run_demo(*, cache: Path, device: str, jobs: int | None) -> dict[str, Any]:
    """Train, draw detections to `OUTPUT_IMAGE_PATH`, and return the metrics. Edited demo files are kept."""
    if DEMO_DIRECTORY.exists() and not SETTINGS_PATH.exists() and any(DEMO_DIRECTORY.iterdir()):
        raise RcnnError(
            f"{DEMO_DIRECTORY} exists and is not the demo's directory. Rename it, or run the demo elsewhere."
        )
    write_if_missing(SETTINGS_PATH, (BUNDLED_CONFIG_DIRECTORY / "demo" / "demo.toml").read_bytes())
    write_scenes(DEMO_DIRECTORY / "data", IMAGE_COUNTS)

    model_path = DEMO_DIRECTORY / "model.rcnn"
    experiment = Experiment(
        config=SETTINGS_PATH, cache=cache, device=device, jobs=jobs, use_project_file=False
    )
    metrics = experiment.write_model(model_path)
    image_paths = [sample.path for sample in experiment.get_samples("test")]
    [output_path] = get_output_paths(image_paths[:1], OUTPUT_IMAGE_PATH)
    save_image(output_path, _draw_grid(Detector.load(model_path, device, jobs), image_paths))
    return metrics.to_dict()


def _draw_grid(detector: Detector, image_paths: Sequence[Path]) -> np.ndarray:
    tiles = []
    for image in map(read_image, image_paths[: _GRID_ROWS * _GRID_COLUMNS]):
        pixels = draw_detections(image, detector(image))
        tiles.append(np.pad(pixels, ((2, 2), (2, 2), (0, 0)), constant_values=255))
    return np.vstack([np.hstack(row) for row in itertools.batched(tiles, _GRID_COLUMNS)])
