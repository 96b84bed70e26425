"""The commands that run a model on images: `detect` and `explain`."""

from pathlib import Path
from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_result
from rcnn.inference.bundled import get_default_model

# An unreadable image is reported later, so that it does not stop the others.
_IMAGE_PATH = click.Path(path_type=Path, readable=False)


@click.command(cls=options.SettingsCommand)
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True, type=_IMAGE_PATH)
@options.model_option
@options.threshold_option
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE_OR_DIRECTORY",
    help="Draw the detections.",
)
@click.option(
    "--save-labels",
    type=(click.Choice(["coco", "voc", "yolo"], case_sensitive=False), click.Path(path_type=Path)),
    metavar="coco|voc|yolo DIRECTORY",
    help="Write the detections as labels, to correct in a labeling tool.",
)
@options.detector_options
@options.json_option
def detect(
    images: tuple[Path, ...],
    model: str | None,
    threshold: float,
    output: Path | None,
    save_labels: tuple[str, Path] | None,
    as_json: bool,
    **detector_options: Any,
) -> None:
    """Detect objects in images, or in directories of images."""
    from rcnn.reporting.tables import format_detections
    from rcnn.workflows.detection import detect_in_files

    results = detect_in_files(
        [path.expanduser() for path in images],
        model or get_default_model(),
        threshold=threshold,
        output_path=output and output.expanduser(),
        label_destination=save_labels,
        **detector_options,
    )
    for result in results:
        print_result(result.record, format_detections(*result, threshold=threshold), as_json=as_json)


@click.command(cls=options.SettingsCommand)
@click.argument("image", type=_IMAGE_PATH)
@options.model_option
@options.threshold_option
@options.create_output_option("explained.png", "Image file to write.")
@options.detector_options
def explain(image: Path, model: str | None, **explain_options: Any) -> None:
    """Draw the result of each stage for one image."""
    from rcnn.workflows.detection import explain_file

    path = explain_file(image.expanduser(), model or get_default_model(), **explain_options)
    print_result({}, [f"Wrote {path}"], as_json=False)
