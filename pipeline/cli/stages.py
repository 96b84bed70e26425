"""One command per stage up to `regress`."""

from typing import Any

import click

from rcnn.cli import options
from rcnn.cli.output import print_result

_DESCRIPTIONS = {
    "proposals": "Compute the region proposals of every image, and report their recall.",
    "rpn": "Train the region proposal network: step 1 of Faster R-CNN.",
    "finetune": "Fine-tune the network, or train Fast R-CNN: step 2 of Faster R-CNN.",
    "rpn2": "Train the RPN again, on the convolutions of step 2.",
    "finetune2": "Train the Fast R-CNN head again, on the same convolutions.",
    "features": "Compute the features of every region, or each image's feature map.",
    "svm": "Train one SVM per class, with hard-negative mining.",
    "regress": "Train one box regressor per class.",
}


def _create_stage_command(stage: str) -> click.Command:
    @click.command(stage, cls=options.SettingsCommand, help=_DESCRIPTIONS[stage])
    @options.run_options
    @options.force_option
    @options.touch_option
    def run_stage(force: bool, touch: bool, as_json: bool, **run_options: Any) -> None:
        from rcnn.api import Experiment

        summary = Experiment(**run_options).run_stage(stage, force=force, touch=touch)
        print_result(summary.values, summary.lines, as_json=as_json)

    return run_stage


STAGE_COMMANDS = [_create_stage_command(stage) for stage in _DESCRIPTIONS]
