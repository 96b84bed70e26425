"""The commands that manage an experiment's files: `init`, `status` and `clean`."""

from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_result, print_text
from rcnn.engine.progress import format_bytes


@click.command(cls=options.SettingsCommand)
@options.data_option
@options.preset_option
@options.set_option
@options.plugin_option
def init(**project_options: Any) -> None:
    """Write rcnn.toml, which defines this directory's experiment."""
    from rcnn.workflows.project import create_project_file

    dataset = create_project_file(**project_options)
    print_text(f"Wrote rcnn.toml for {len(dataset.samples):,} labeled images. Next: rcnn train")


@click.command(cls=options.SettingsCommand)
@options.run_options
def status(as_json: bool, **run_options: Any) -> None:
    """Show which stages are up to date, and why the others would rerun."""
    from rcnn.api import Experiment

    stages = Experiment(**run_options).get_status()
    result = stages.to_dict()
    location = f"in {run_options['cache']}; `rcnn clean` lists what else is there"
    total_line = f"{'total':<19}{format_bytes(result['bytes']):>9}  {location}"
    print_result(result, [*stages.format_lines(), total_line], as_json=as_json)


@click.command(cls=options.SettingsCommand)
@options.run_options
@click.option("-y", "--yes", is_flag=True, help="Delete without asking.")
def clean(yes: bool, as_json: bool, **run_options: Any) -> None:
    """List outdated artifacts, and delete them if you confirm.

    It keeps the latest run of each preset on this dataset, and whatever these settings use.
    """
    from rcnn.api import Experiment

    experiment = Experiment(**run_options)
    groups = experiment.find_outdated_artifacts()
    for group in groups:
        amount = f"{len(group.artifacts):>7,} outdated {format_bytes(group.bytes):>9}"
        print_text(f"{amount}  {group.step_name}: {group.reason}", to_stderr=as_json)
    artifacts = [artifact for group in groups for artifact in group.artifacts]
    is_confirmed = artifacts and (yes or _confirm_deletion())
    deleted_count = experiment.delete_outdated_artifacts(groups) if is_confirmed else 0
    message = f"Deleted {deleted_count:,} of {len(artifacts):,} outdated files."
    if artifacts and not is_confirmed:
        message += " Confirm, or give --yes, to delete them."
    result = {"outdated": [artifact.path for artifact in artifacts], "deleted": deleted_count}
    print_result(result, [message], as_json=as_json)


def _confirm_deletion() -> bool:
    try:
        return click.confirm("Delete them?", err=True)
    except click.Abort:
        return False
