"""The commands that measure accuracy: `evaluate`, `compare` and `report`."""

from pathlib import Path
from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_result
from rcnn.stages.common.errors import RcnnError


@click.command(cls=options.SettingsCommand)
@options.run_options
@options.force_option
@options.touch_option
@click.option("--model", metavar="FILE", help="Evaluate this model file, or `voc`, without the cache.")
@click.option("--detections", type=click.Path(path_type=Path), help="Evaluate this COCO results file.")
@click.option("--split", metavar="NAME", help="Evaluation split.")
def evaluate(
    force: bool,
    touch: bool,
    model: str | None,
    detections: Path | None,
    split: str | None,
    as_json: bool,
    **run_options: Any,
) -> None:
    """Evaluate the experiment, a model file or a results file."""
    from rcnn.reporting.tables import format_metrics

    if model and detections:
        raise RcnnError("Give --model or --detections, not both.")
    if (model or detections) and run_options["scheduler"]:
        raise RcnnError("--model and --detections are evaluated on this machine. Leave out --scheduler.")
    if model:
        from rcnn.workflows.evaluation import evaluate_model

        metrics = evaluate_model(model, split=split, **run_options)
    elif detections:
        from rcnn.workflows.evaluation import evaluate_results_file

        metrics = evaluate_results_file(detections, split=split, **run_options)
    else:
        from rcnn.api import Experiment

        if split:
            run_options["settings"]["data.test"] = split
        metrics = Experiment(**run_options).evaluate(force=force, touch=touch)
    result = metrics.to_dict()
    print_result(result, format_metrics(result), as_json=as_json)


@click.command(cls=options.SettingsCommand)
@options.run_options
@click.option(
    "--grid",
    multiple=True,
    required=True,
    metavar="KEY=A,B ...",
    help="Values to try, such as svm.c=0.001,0.01.",
)
def compare(grid: tuple[str, ...], as_json: bool, **run_options: Any) -> None:
    """Evaluate every combination of some settings, and print a table."""
    from rcnn.reporting.tables import format_comparison
    from rcnn.workflows.comparison import compare_grid

    result = compare_grid(grid, **run_options).to_dict()
    print_result(result, format_comparison(result["runs"]), as_json=as_json)


@click.command(cls=options.SettingsCommand)
@options.run_options
@options.create_output_option("report.html", "HTML file to write.")
def report(output_path: Path, as_json: bool, **run_options: Any) -> None:
    """Write a page with each stage's results, and an error analysis."""
    from rcnn.api import Experiment

    Experiment(**run_options).write_report(output_path)
    print_result({"report": str(output_path)}, [f"Wrote {output_path}"], as_json=as_json)
