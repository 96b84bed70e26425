"""Each stage's time and peak memory on a dataset, and on one ten times its size."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rcnn.datasets.loader import load_dataset
from rcnn.stages.common.errors import RcnnError
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_command
from scripts.bench.results import Comparison, Measurement, Row, sum_measurements

IMAGE_COUNTS = (250, 2500)
STAGES = ("proposals", "finetune", "features", "svm", "regress", "evaluate")
# The default number of steps is proportional to the number of images, and would take an hour.
SETTINGS = {"proposals.limit": 10, "finetune.steps": 10}


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    small, large = (_measure_stages(inputs, image_count) for image_count in IMAGE_COUNTS)
    for stage in STAGES:
        yield Comparison(f"`rcnn {stage}` from an empty cache", _compare_sizes(small[stage], large[stage]))
    small_total, large_total = (
        sum_measurements(measurements[STAGES[0]].name, list(measurements.values()))
        for measurements in (small, large)
    )
    small_row, large_row = _compare_sizes(small_total, large_total)
    title = f"Sum of all stages, up to {large_total.name}"
    yield Comparison(title, [small_row, replace(large_row, role="command")])


def _measure_stages(inputs: Inputs, image_count: int) -> dict[str, Measurement]:
    """Run the stages in order on the first `image_count` images, a fifth of which are the test split."""
    samples = load_dataset(inputs.data).samples[:image_count]
    if len(samples) < image_count:
        raise RcnnError(
            f"This benchmark needs {image_count:,} images, but {inputs.data} has {len(samples):,}."
        )
    test_count = image_count // 5
    spec = inputs.create_spec(samples[test_count:], samples[:test_count]).with_settings(SETTINGS)
    with tempfile.TemporaryDirectory(dir=inputs.directory) as cache_directory:
        spec = replace(spec, cache=Path(cache_directory))
        name = f"{image_count:,} images"
        return {stage: measure_command(name, spec.create_cli_command(stage)) for stage in STAGES}


def _compare_sizes(small: Measurement, large: Measurement) -> list[Row]:
    time_ratio = large.seconds / small.seconds
    memory_ratio = large.peak_bytes / small.peak_bytes
    return [Row(small), Row(large, result=f"{time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory")]
