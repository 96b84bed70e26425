"""Repeating a published experiment on VOC 2007."""

from pathlib import Path
from typing import Any

from rcnn.api import Experiment
from rcnn.config.loader import BUNDLED_CONFIG_DIRECTORY, format_setting_value, load_settings
from rcnn.config.schema import SECTIONS
from rcnn.datasets.download import download_dataset
from rcnn.inference.model_file import validate_model_destination
from rcnn.reporting.published import OFFICIAL_IMAGE_COUNTS, PUBLISHED_RESULTS
from rcnn.stages.common.errors import RcnnError

_SPLIT_SETTINGS = {"data.train": "trainval", "data.test": "test"}


def run_paper_experiment(model_path: Path, *, touch: bool, **options: Any) -> dict[str, Any]:
    """Return the metrics, the `published` result, and this run's `differences` from the published setup.

    `options` are the arguments of `Experiment`. Their `config` names the paper.
    """
    name = (options["config"] or "paper").lower()
    if name not in PUBLISHED_RESULTS or options["preset"]:
        raise RcnnError(
            f"Choose the experiment with --config alone, as one of: {', '.join(PUBLISHED_RESULTS)}."
        )
    config = BUNDLED_CONFIG_DIRECTORY / f"{name}.toml"
    overrides = _SPLIT_SETTINGS | options["settings"]
    # Invalid options fail before the download.
    _, settings = load_settings(
        data=options["data"], config=config, overrides=overrides, use_project_file=False
    )
    validate_model_destination(model_path)
    data = settings.data.path or download_dataset("voc2007", Path("data"))[0]
    options |= {"data": data, "config": config, "settings": overrides}
    experiment = Experiment(**options, use_project_file=False)
    metrics = experiment.write_model(model_path, touch=touch)

    _, published_settings = load_settings(config=config, overrides=_SPLIT_SETTINGS, use_project_file=False)
    expected_values = published_settings.select(*SECTIONS)
    differences = [
        f"{key} is {format_setting_value(value)}"
        for key, value in settings.select(*SECTIONS).items()
        if key != "data.path" and value != expected_values.get(key)
    ]
    image_counts = len(experiment.get_samples("train")), metrics.image_count
    if image_counts != OFFICIAL_IMAGE_COUNTS:
        differences.append(
            "it has {:,} and {:,} images, not {:,} and {:,}".format(*image_counts, *OFFICIAL_IMAGE_COUNTS)
        )
    published = PUBLISHED_RESULTS[name]._asdict()
    return metrics.to_dict() | {"model": str(model_path), "published": published, "differences": differences}
