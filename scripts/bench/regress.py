"""Box regression, compared with a plain use of scikit-learn's Ridge, and its memory on growing datasets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rcnn.stages.regress import select_examples, train_regressor
from rcnn.store.hdf5 import read_arrays
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.peers.regress import setup_ridge
from scripts.bench.results import API_NAME, Comparison, Row, compare_with_peers
from scripts.bench.workload import Workload

IMAGE_COUNT = 20
WEIGHT_TOLERANCE = 1e-3
# Memory grows until a class has as many examples as pool5 has features, 9,216.
EXAMPLE_COUNTS = (10_000, 100_000)
MEMORY_TOLERANCE = 0.1


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(IMAGE_COUNT * scale)
    workload = spec.create_workload("regress")
    api = measure_function(API_NAME, setup_rcnn, workload)
    peer = measure_function("Ridge", setup_ridge, workload)
    commands = spec.measure_stage_commands("regress")

    stored_weights = read_arrays(spec.build_artifacts("regress")[0], "regressor")["weights"]
    errors = [
        np.linalg.norm(weights - peer.result) / np.linalg.norm(peer.result)
        for weights in (api.result, stored_weights, stored_weights)
    ]
    rows = compare_with_peers(
        [api, *commands],
        [(peer, 1)],
        results=[*(f"relative difference from Ridge's weights {error:.0e}" for error in errors), ""],
        targets={"same weights": errors[0] <= WEIGHT_TOLERANCE},
    )
    yield Comparison(f"Box regression, {len(workload.classes)} classes, {len(workload.samples)} images", rows)


def setup_rcnn(workload: Workload) -> Callable[[], np.ndarray]:
    settings = workload.settings.regress
    images = workload.load_pool5_regions()
    labels = range(len(workload.classes))
    train_regressor([images[0]], labels, settings)
    return lambda: train_regressor(images, labels, settings, jobs=workload.jobs).weights


def run_memory_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    """Merge all classes into one, and repeat the images until it has each of `EXAMPLE_COUNTS`."""
    workload = _merge_classes(inputs.create_subset_spec(IMAGE_COUNT).create_workload("regress"))
    examples_per_copy = sum(
        len(select_examples(image, iou_threshold=workload.settings.regress.min_iou)[0].regions)
        for image in workload.load_pool5_regions()
    )
    rows = []
    for example_count in EXAMPLE_COUNTS:
        copy_count = math.ceil(example_count / examples_per_copy)
        repeated_workload = replace(
            workload,
            samples=[*workload.samples] * copy_count,
            inputs={name: [*paths] * copy_count for name, paths in workload.inputs.items()},
        )
        measurement = measure_function(API_NAME, setup_rcnn, repeated_workload)
        rows.append(Row(measurement, result=f"{examples_per_copy * copy_count:,} examples"))
    small, large = rows
    is_bounded = large.measurement.peak_bytes <= (1 + MEMORY_TOLERANCE) * small.measurement.peak_bytes
    large = replace(large, role="api", targets={f"memory within {MEMORY_TOLERANCE:.0%}": is_bounded})
    title = f"Box regression, one class, {IMAGE_COUNT} images repeated up to {large.result}"
    yield Comparison(title, [small, large])


def _merge_classes(workload: Workload) -> Workload:
    samples = [
        sample._replace(objects=tuple(annotation._replace(label="object") for annotation in sample.objects))
        for sample in workload.samples
    ]
    return replace(workload, samples=samples, classes=["object"])
