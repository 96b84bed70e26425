"""Creating `rcnn.toml`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rcnn.config.loader import PROJECT_FILE, format_project_file, load_settings, parse_overrides
from rcnn.datasets.loader import load_dataset
from rcnn.datasets.types import Dataset
from rcnn.files import write_atomic
from rcnn.stages.common.components import DATASET_FORMATS
from rcnn.stages.common.errors import RcnnError


def create_project_file(data: str | None, *, preset: str | None, settings: Mapping[str, Any]) -> Dataset:
    """Write `rcnn.toml` in the working directory if its dataset loads, and return that dataset."""
    if os.path.lexists(PROJECT_FILE):
        raise RcnnError(f"{PROJECT_FILE} exists, and is left as it is. Edit it, or delete it first.")
    selected_preset, merged = load_settings(data=data, preset=preset, overrides=settings)
    if merged.data.path is None:
        raise RcnnError("Name the dataset: rcnn init --data PATH")
    dataset = load_dataset(Path(merged.data.path), format=merged.data.format)
    values = parse_overrides(settings) | merged.select("data.path")
    if dataset.format in DATASET_FORMATS and DATASET_FORMATS.get(dataset.format).is_plugin:
        # A later command without the plugin then fails, instead of reading the labels in another way.
        values["data.format"] = dataset.format
    write_atomic(PROJECT_FILE, format_project_file(selected_preset, values).encode())
    return dataset
