"""Whole detectors, trained on minitrain from an empty cache and evaluated on minival, and their peers."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import rcnn
from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.loader import load_dataset
from rcnn.datasets.types import Sample
from rcnn.stages.common.structures import Detections
from rcnn.stages.evaluate import evaluate_detections
from scripts.bench.experiments import ExperimentSpec
from scripts.bench.inputs import Inputs
from scripts.bench.measure import MAKE, RCNN, measure_command, measure_function
from scripts.bench.results import API_NAME, Comparison, Measurement, Row, sum_measurements
from scripts.bench.timer import Timer
from scripts.bench.workload import Workload

# Latency is measured on images of VOC's most common width and height.
LATENCY_IMAGE_SIZE = (500, 375)
LATENCY_IMAGE_COUNT = 40
REPEAT_COUNT = 3

# Maps training samples and class names to a function that detects in one sample.
type DetectorFactory = Callable[[Sequence[Sample], Sequence[str]], Callable[[Sample], Detections]]


class DetectorQuality(NamedTuple):
    """The VOC 2007 mAP in percent, and the mean latency per image in seconds."""

    map_percent: float
    latency: float

    def __str__(self) -> str:
        return f"{self.map_percent:.1f} mAP; {self.latency:.2f} s per image"


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    """The presets have the same feature maps. Those are computed once, and their time is added to each."""
    row_builders = {"shared": _compare_shared, "fast": _compare_fast, "faster": _compare_faster}
    with tempfile.TemporaryDirectory(dir=inputs.directory) as directory:
        spec = _copy_mini_splits(inputs, Path(directory))
        maps = measure_command("The feature maps", spec.create_cli_command("features", "--preset", "faster"))
        for preset, build_rows in row_builders.items():
            preset_spec = replace(spec, cache=shutil.copytree(spec.cache, Path(directory, preset)))
            training = _measure_training(preset, preset_spec, maps)
            yield Comparison(f"`{preset}`, minitrain to minival", build_rows(preset_spec, training))


def _compare_shared(spec: ExperimentSpec, training: Measurement) -> list[Row]:
    from scripts.bench.peers.detr import load_detr
    from scripts.bench.peers.faster_rcnn import build_resnet18_model, train_faster_rcnn

    targets = {
        "65 mAP": training.result.map_percent >= 65,
        "8 min": training.seconds <= 480,
        "0.5 s per image": training.result.latency <= 0.5,
    }
    retraining = _measure_retraining(spec)
    train_peer = partial(train_faster_rcnn, build_model=build_resnet18_model, seconds=training.seconds)
    peers = [
        _measure_peer("torchvision, ResNet-18 FPN, same training time", train_peer, spec),
        _measure_peer("DETR, trained on COCO", load_detr, spec),
    ]
    return [
        Row(training, role="command", result=str(training.result), targets=targets),
        Row(retraining, targets={"45 s": retraining.seconds <= 45}),
        *(Row(peer, result=str(peer.result)) for peer in peers),
    ]


def _compare_fast(spec: ExperimentSpec, training: Measurement) -> list[Row]:
    return [Row(training, result=str(training.result))]


def _compare_faster(spec: ExperimentSpec, training: Measurement) -> list[Row]:
    from scripts.bench.peers.faster_rcnn import build_dinov2_model, train_faster_rcnn

    train_peer = partial(train_faster_rcnn, build_model=build_dinov2_model, seconds=2 * training.seconds)
    peer = _measure_peer("torchvision, same backbone, twice the training time", train_peer, spec)
    targets = {
        "the peer's mAP in half its time": training.result.map_percent >= peer.result.map_percent,
        "latency no higher": training.result.latency <= peer.result.latency,
    }
    return [Row(training, result=str(training.result), targets=targets), Row(peer, result=str(peer.result))]


def run_bundled_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    image_path = next(filter(_has_latency_size, inputs.samples)).path
    measure = partial(measure_command, repeat_count=REPEAT_COUNT)
    cli = measure("`rcnn detect`", [RCNN, "detect", image_path, "--device", "cpu"])
    make = measure("`make detect`", [*MAKE, "detect", f"IMAGE={image_path}", "DEVICE=cpu"])
    torch_import = measure("`import torch` alone", [sys.executable, "-c", "import torch"])
    targets = {"`import torch` plus 2 s": cli.seconds <= torch_import.seconds + 2}
    rows = [Row(cli, role="command", targets=targets), Row(make), Row(torch_import)]
    yield Comparison("The bundled detector on one image", rows)


def _copy_mini_splits(inputs: Inputs, directory: Path) -> ExperimentSpec:
    """Return an experiment in `directory` with an empty cache, and a dataset whose labels may be edited."""
    spec = inputs.create_spec(_load_split(inputs.data, "minitrain"), _load_split(inputs.data, "minival"))
    data = shutil.copytree(spec.data, directory / "data")
    return replace(spec, data=data, settings={"data.test": "val"}, cache=directory / "cache")


def _load_split(data: Path, split: str) -> list[Sample]:
    return [sample for sample in load_dataset(data).samples if split in sample.splits]


def _has_latency_size(sample: Sample) -> bool:
    return (sample.width, sample.height) == LATENCY_IMAGE_SIZE


def _measure_training(preset: str, spec: ExperimentSpec, maps: Measurement) -> Measurement:
    """Return the cost of `maps` plus `rcnn train`, with the model's `DetectorQuality` as the result."""
    model_path = spec.cache.with_name("model.rcnn")
    command = spec.create_cli_command("train", "--preset", preset, "--output", model_path, "--json")
    training = measure_command("`rcnn train`", command)
    samples = list(filter(_has_latency_size, _load_split(spec.data, "val")))[:LATENCY_IMAGE_COUNT]
    workload = Workload(jobs=spec.jobs, samples=samples)
    detection = measure_function(API_NAME, partial(setup_rcnn, model_path=model_path), workload)
    quality = DetectorQuality(
        100 * json.loads(training.result)["map_voc07"], detection.seconds / len(samples)
    )
    return replace(sum_measurements(training.name, [maps, training]), result=quality)


def _measure_retraining(spec: ExperimentSpec) -> Measurement:
    """Time `shared` with one object relabeled as a new class, and then restore its label."""
    path = spec.data / "Annotations" / f"{_load_split(spec.data, 'train')[0].path.stem}.xml"
    original_text = path.read_text()
    path.write_text(re.sub(r"<name>\w+", "<name>new", original_text, count=1))
    command = spec.create_cli_command("train", "--preset", "shared")
    measurement = measure_command("`rcnn train`, after adding a class", command)
    path.write_text(original_text)
    return measurement


def _measure_peer(name: str, create_detector: DetectorFactory, spec: ExperimentSpec) -> Measurement:
    setup = partial(setup_peer, create_detector=create_detector, data=spec.data)
    return measure_function(name, setup, Workload(jobs=spec.jobs))


def setup_rcnn(workload: Workload, *, model_path: Path) -> Callable[[], list[Detections]]:
    detector = rcnn.Detector.load(model_path, device="cpu", jobs=workload.jobs)
    detector(workload.samples[0].path)
    return lambda: [detector(sample.path) for sample in workload.samples]


def setup_peer(
    workload: Workload, *, create_detector: DetectorFactory, data: Path
) -> Callable[[], DetectorQuality]:
    classes = load_dataset(data).classes
    train_samples = _load_split(data, "train")
    test_samples = _load_split(data, "val")

    def train_and_evaluate() -> DetectorQuality:
        detect = create_detector(train_samples, classes)
        detections = []
        latencies = []
        for sample in test_samples:
            with Timer() as timer:
                detections.append(detect(sample))
            if _has_latency_size(sample):
                latencies.append(timer.seconds)
        truths = [create_ground_truth(sample, classes) for sample in test_samples]
        metrics = evaluate_detections(detections, truths, classes)
        # The first image is the warm-up.
        return DetectorQuality(100 * metrics["map_voc07"], mean(latencies[1:]))

    return train_and_evaluate
