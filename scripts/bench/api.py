"""`rcnn.Experiment` beside the command line: a whole run, and a call that has nothing to compute."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from scripts.bench.experiments import ExperimentSpec
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_command, measure_function
from scripts.bench.results import API_NAME, Comparison, Row
from scripts.bench.workload import Workload

TRAIN_COUNT = 400
TEST_COUNT = 100
MAX_UP_TO_DATE_SECONDS = 0.3
# Two runs of the same command differ by about this factor.
MAX_TIME_RATIO = 1.05
SETTINGS = {"proposals.limit": 30, "proposals.size": 200, "warp.size": 99, "svm.layer": "pool5"}


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(TRAIN_COUNT, test_count=TEST_COUNT).with_settings(SETTINGS)
    spec = replace(spec, cache=inputs.directory / "cache-api")
    title = f"`evaluate`, {TRAIN_COUNT + TEST_COUNT} images"
    command = spec.create_cli_command("evaluate", "--json")
    workload = Workload(jobs=spec.jobs)

    shutil.rmtree(spec.cache, ignore_errors=True)
    cli = measure_command("`rcnn evaluate`", command)
    shutil.rmtree(spec.cache)
    api = measure_function(API_NAME, partial(_set_up_evaluation, spec, 0), workload)
    targets = {
        "no slower": api.seconds <= MAX_TIME_RATIO * cli.seconds,
        "same metrics": api.result == json.loads(cli.result)["classes"],
    }
    yield Comparison(
        f"{title}, empty cache", [Row(api, role="api", targets=targets), Row(cli, role="command")]
    )

    api = measure_function(API_NAME, partial(_set_up_evaluation, spec, 1), workload)
    cli = measure_command("`rcnn evaluate`", command)
    targets = {f"{MAX_UP_TO_DATE_SECONDS} s": api.seconds <= MAX_UP_TO_DATE_SECONDS}
    yield Comparison(
        f"{title}, up to date", [Row(api, role="api", targets=targets), Row(cli, role="command")]
    )


def _set_up_evaluation(spec: ExperimentSpec, earlier_call_count: int, _: Workload) -> Callable[[], object]:
    experiment = spec.create_experiment()
    for _index in range(earlier_call_count):
        experiment.evaluate()
    return lambda: experiment.evaluate().to_dict()["classes"]
