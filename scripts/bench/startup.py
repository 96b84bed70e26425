"""The latency of commands that have nothing to compute."""

from collections.abc import Iterator

from scripts.bench.inputs import Inputs
from scripts.bench.measure import RCNN, measure_command
from scripts.bench.results import Comparison, Row

REPEAT_COUNT = 5
MAX_HELP_SECONDS = 0.3
MAX_UP_TO_DATE_SECONDS = 1.5
# These give as many artifacts to check as any settings with pool5, and take seconds to run.
SETTINGS = {
    "proposals.limit": 2,
    "proposals.size": 16,
    "proposals.min_side": 1,
    "warp.size": 63,
    "svm.layer": "pool5",
}


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    spec = inputs.create_full_spec().with_settings(SETTINGS)
    measure_command("Bringing the whole dataset up to date", spec.create_cli_command("evaluate"))
    image_count = len(spec.create_workload("proposals-train", "proposals-test").samples)
    state = f", {image_count:,} images, up to date"
    cases = [
        ("`rcnn --help`", "", [RCNN, "--help"], MAX_HELP_SECONDS),
        ("`rcnn status`", state, spec.create_cli_command("status"), MAX_UP_TO_DATE_SECONDS),
        ("`rcnn evaluate`", state, spec.create_cli_command("evaluate"), MAX_UP_TO_DATE_SECONDS),
        ("`make evaluate`", state, spec.create_make_command("evaluate"), MAX_UP_TO_DATE_SECONDS),
    ]
    for name, title_suffix, command, max_seconds in cases:
        measurement = measure_command(name, command, repeat_count=REPEAT_COUNT)
        targets = {f"{max_seconds} s": measurement.seconds <= max_seconds}
        yield Comparison(name + title_suffix, [Row(measurement, role="command", targets=targets)])
