"""The commands that run every stage and write a model file: `train`, `paper` and `demo`."""

from pathlib import Path
from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_result
from rcnn.inference.bundled import DEFAULT_MODEL_FILE


@click.command(cls=options.SettingsCommand)
@options.run_options
@click.option("--force", is_flag=True, help="Rerun every stage even if it is up to date.")
@options.touch_option
@options.create_output_option(DEFAULT_MODEL_FILE, "Model file to write.")
def train(force: bool, touch: bool, output_path: Path, as_json: bool, **run_options: Any) -> None:
    """Run every stage, write the model file, and print its metrics."""
    from rcnn.api import Experiment
    from rcnn.reporting.tables import format_metrics

    metrics = Experiment(**run_options).write_model(output_path, force=force, touch=touch)
    result = metrics.to_dict() | {"model": str(output_path)}
    print_result(result, format_metrics(result), as_json=as_json)


@click.command(cls=options.SettingsCommand)
@options.run_options
@options.touch_option
@options.create_output_option("paper.rcnn", "Model file to write.")
def paper(touch: bool, output_path: Path, as_json: bool, **run_options: Any) -> None:
    """Repeat the paper's experiment on VOC 2007, and compare the results.

    It downloads the dataset to ./data, unless --data names a copy, and ignores rcnn.toml. --config selects
    another paper: fast-alexnet, fast-vgg16, faster-alexnet or faster-vgg16.
    """
    from rcnn.reporting.published import format_published_comparison
    from rcnn.workflows.paper import run_paper_experiment

    result = run_paper_experiment(output_path, touch=touch, **run_options)
    print_result(result, format_published_comparison(result), as_json=as_json)


@click.command()
@options.cache_option
@options.device_option
@options.jobs_option
def demo(**run_options: Any) -> None:
    """Train and detect on generated scenes, with nothing to download."""
    from rcnn.reporting.tables import format_ap_table, format_metrics_summary
    from rcnn.workflows.demo import OUTPUT_IMAGE_PATH, SETTINGS_PATH, run_demo

    metrics = run_demo(**run_options)
    lines = [
        *format_ap_table(metrics),
        "",
        f"Detections in scenes that it was not trained on: {OUTPUT_IMAGE_PATH}",
        "Change a setting and rerun single stages, with either of:",
        f"  make evaluate CONFIG={SETTINGS_PATH} SET=svm.c=0.01",
        f"  rcnn evaluate --config {SETTINGS_PATH} --set svm.c=0.01",
        "",
        *format_metrics_summary(metrics),
        f"mAP {metrics['map_voc07']:.3f}",
    ]
    print_result(metrics, lines, as_json=False)
