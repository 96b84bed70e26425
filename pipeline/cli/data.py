"""`rcnn data` and `rcnn download`."""

from pathlib import Path
from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_text


@click.command(cls=options.SettingsCommand)
@click.argument("path", type=click.Path(path_type=Path))
@options.set_option
@options.plugin_option
@click.option("--json", "as_json", is_flag=True, help="Print every image and box as JSON.")
@click.option("--check-all", is_flag=True, help="Decode every image, even of a large dataset.")
def data(path: Path, settings: dict[str, Any], as_json: bool, check_all: bool) -> None:
    """Show the contents and problems of a dataset.

    PATH is a directory or a label file in PASCAL VOC, COCO, YOLO or CSV format, or in that of a plugin.
    """
    import json

    from rcnn.config.schema import create_settings
    from rcnn.datasets.inspection import inspect_dataset
    from rcnn.datasets.summary import format_problems

    report = inspect_dataset(path, create_settings(settings), check_all=check_all)
    if not report.images_decoded:
        click.echo("The dataset is large, so only image headers were checked (see --check-all).", err=True)
    if as_json:
        print_text(json.dumps(report.to_dict()))
        for line in format_problems(report.dataset.problems):
            click.echo(line, err=True)
    else:
        print_text(report.format_text())


@click.command()
@click.argument("name", type=click.Choice(["voc2007", "voc2012"], case_sensitive=False))
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="data",
    show_default=True,
    help="Output directory for the archives and the extracted VOCdevkit.",
)
def download(name: str, output: Path) -> None:
    """Download an official PASCAL VOC dataset, and print the directory to pass as --data."""
    from rcnn.datasets.download import download_dataset

    directory, was_downloaded = download_dataset(name, output)
    if not was_downloaded:
        click.echo("The directory exists already, and was not modified.", err=True)
    click.echo(directory)
