"""Evaluation without the cache: of any detector, on any labeled dataset."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.images.decoding import read_image
from rcnn.datasets.loader import load_dataset
from rcnn.datasets.splits import resolve_evaluation_split
from rcnn.datasets.summary import format_problems
from rcnn.datasets.types import Dataset, Sample
from rcnn.engine.hardware import limit_native_threads
from rcnn.engine.preflight import validate_images
from rcnn.engine.progress import format_count, track_progress
from rcnn.files import digest_file
from rcnn.inference.metrics import Metrics, create_metrics
from rcnn.inference.model import ModelInput
from rcnn.inference.model_file import shorten_digest
from rcnn.stages.common.component import name_image_in_errors
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.structures import Detections
from rcnn.stages.common.threads import thread_map
from rcnn.stages.evaluate import compute_pr_curves, evaluate_with_and_without_regression
from rcnn.store.stat_cache import StatCache

if TYPE_CHECKING:
    from rcnn.inference.detector import Detector

logger = logging.getLogger(__name__)


def evaluate_detector(
    detector: "Detector", data: str | os.PathLike[str] | Dataset, *, split: str | None = None
) -> Metrics:
    """Return the metrics of `detector` on a dataset or its path, without the images that it was trained on.

    `split` defaults to `val`, `valid` or `test`, or else to all images of a dataset with at most one split.
    """
    if not isinstance(data, str | os.PathLike | Dataset):
        raise RcnnError(f"data must be a dataset or its path, got {type(data).__name__}.")
    dataset = data if isinstance(data, Dataset) else load_dataset(Path(data))
    samples = select_evaluation_samples(dataset, split, dataset_name=str(dataset.root))
    return evaluate_on_samples(detector, samples, dataset.classes)


def select_evaluation_samples(dataset: Dataset, split: str | None, *, dataset_name: str) -> Sequence[Sample]:
    """Return the samples of the evaluation split, and log that split and the dataset's problems."""
    split_name, samples = resolve_evaluation_split(dataset, split)
    logger.info(
        f"Dataset {dataset_name} ({dataset.format.upper()}); "
        f"evaluating on {split_name} ({format_count(len(samples), 'image')})"
    )
    for line in format_problems(dataset.problems):
        logger.warning(line)
    return samples


def evaluate_on_samples(
    detector: "Detector", samples: Sequence[Sample], dataset_classes: Sequence[str]
) -> Metrics:
    """Return the metrics of the classes that the model and the dataset share, matched in any letter case."""
    samples, excluded_count = _exclude_training_images(detector, samples)
    classes, label_map = _match_classes(detector.classes, dataset_classes)
    validate_images(samples, jobs=detector.jobs, stat_cache=StatCache())

    def detect(sample: Sample) -> list[Detections]:
        image = read_image(sample.path)
        with name_image_in_errors(sample.path):
            variants = detector.model.detect_for_evaluation(
                ModelInput(image.width, image.height, image=image)
            )
        progress.update()
        relabeled = (replace(detections, labels=label_map[detections.labels]) for detections in variants)
        return [detections[detections.labels >= 0] for detections in relabeled]

    with track_progress("detect", len(samples)) as progress, limit_native_threads():
        regressed, unregressed = zip(*thread_map(detect, samples, detector.jobs), strict=True)
    truths = []
    for sample in samples:
        objects = tuple(annotation for annotation in sample.objects if annotation.label in classes)
        truths.append(create_ground_truth(sample._replace(objects=objects), classes))
    summary = evaluate_with_and_without_regression(regressed, unregressed, truths, classes)
    return create_metrics(
        summary | {"excluded_training_images": excluded_count},
        compute_pr_curves(regressed, truths),
        compute_pr_curves(unregressed, truths),
    )


def _exclude_training_images(
    detector: "Detector", samples: Sequence[Sample]
) -> tuple[Sequence[Sample], int | None]:
    """Return the samples that the model was not trained on, and the number of others (None if unknown)."""
    if detector.training_image_digests is None:
        logger.warning(
            "the model does not record its training images (format version 1), so they cannot be left out. "
            "The metrics are too high if this dataset contains any."
        )
        return samples, None
    training_digests = set(detector.training_image_digests.ravel().tolist())
    unseen = [
        sample for sample in samples if shorten_digest(digest_file(sample.path)) not in training_digests
    ]
    if not unseen:
        raise RcnnError(
            f"The model was trained on all {len(samples):,} of these images, so none can be evaluated. "
            "Choose other images with --data or --split."
        )
    if excluded_count := len(samples) - len(unseen):
        logger.info(
            f"Left out {excluded_count:,} of {len(samples):,} images, because the model was trained on them."
        )
    return unseen, excluded_count


def _match_classes(
    model_classes: Sequence[str], dataset_classes: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """Return the shared classes as the dataset spells them, and each model class's index there, or -1."""
    by_casefold = {name.casefold(): name for name in dataset_classes}
    matches = {
        name: name if name in dataset_classes else by_casefold.get(name.casefold()) for name in model_classes
    }
    classes = [name for name in dataset_classes if name in matches.values()]
    log_unmatched_classes("the model", [name for name, match in matches.items() if match is None])
    log_unmatched_classes("the data", [name for name in dataset_classes if name not in classes])
    if not classes:
        raise RcnnError("The model and the data share no class, so there is nothing to evaluate.")
    return classes, np.array([-1 if match is None else classes.index(match) for match in matches.values()])


def log_unmatched_classes(source: str, names: Sequence[str]) -> None:
    """Log the classes, if any, that only `source` has."""
    if names:
        logger.info(f"Classes only in {source}, not evaluated: {', '.join(names)}")
