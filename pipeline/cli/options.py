"""The options that several commands share."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from rcnn.cli.output import reserve_stdout
from rcnn.stages.common.settings import DEFAULT_SCORE_THRESHOLD


class SettingsCommand(click.Command):
    """Lets several KEY=VALUE arguments follow one `--set` or `--grid`, and keeps plugins off stdout."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            if expanded[-2:-1] in (["--set"], ["--grid"]) and re.match(r"\w[\w.-]*=", argument):
                expanded.append(expanded[-2])
            expanded.append(argument)
        return super().parse_args(ctx, expanded)

    def invoke(self, ctx: click.Context) -> Any:
        with reserve_stdout(ctx):
            return super().invoke(ctx)


def _parse_assignments(
    context: click.Context, option: click.Option, arguments: Sequence[str]
) -> dict[str, Any]:
    if not arguments:
        return {}
    from rcnn.config.loader import parse_overrides, split_assignments

    return parse_overrides(dict(split_assignments(arguments)))


def _load_plugins(context: click.Context, option: click.Option, sources: Sequence[str]) -> None:
    for source in sources:
        from rcnn.config.plugins import load_plugin

        with reserve_stdout(context):
            load_plugin(source)


# Eager, because the other options may name what a plugin registers.
plugin_option = click.option(
    "--plugin",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_load_plugins,
    metavar="FILE_OR_MODULE",
    help="Python code that registers plugins. May be repeated.",
)
data_option = click.option("--data", metavar="PATH", help="Dataset directory or label file.")
preset_option = click.option(
    "--preset", metavar="NAME", help="classic, shared, fast or faster.  [default: classic]"
)
config_option = click.option(
    "--config", metavar="FILE", help="TOML settings file, or a bundled one such as `paper`."
)
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    callback=_parse_assignments,
    metavar="KEY=VALUE ...",
    help="Settings, such as svm.c=0.01.",
)
cache_option = click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default="cache",
    show_default=True,
    help="Directory of the artifacts.",
)
model_option = click.option(
    "--model", metavar="FILE", help="Model file, or `voc`.  [default: model.rcnn if it exists, else voc]"
)
threshold_option = click.option(
    "--threshold",
    type=float,
    default=DEFAULT_SCORE_THRESHOLD,
    show_default=True,
    help="Minimum score of a detection, in [0, 1].",
)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda", "mps"], case_sensitive=False),
    default="auto",
    help="Device of the networks. auto is CUDA if available, else the CPU.",
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Number of cores.  [default: all]"
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler, or of its JSON file."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
force_option = click.option("--force", is_flag=True, help="Rerun this stage even if it is up to date.")
touch_option = click.option(
    "--touch",
    is_flag=True,
    help="Accept the artifacts from before a code edit that cannot have changed them.",
)


def combine_options(*options: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that adds `options` in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def create_output_option(default: str, description: str) -> Callable[..., Any]:
    """Return the option `-o`, which the command receives as `output_path`."""
    return click.option(
        "-o",
        "--output",
        "output_path",
        type=click.Path(path_type=Path),
        default=default,
        show_default=True,
        callback=lambda context, option, path: path.expanduser(),
        help=description,
    )


# `as_json`, and the arguments of `Experiment`.
run_options = combine_options(
    data_option,
    preset_option,
    config_option,
    set_option,
    plugin_option,
    cache_option,
    device_option,
    jobs_option,
    scheduler_option,
    json_option,
)
# The arguments of `load_detector`.
detector_options = combine_options(set_option, plugin_option, device_option, jobs_option)
