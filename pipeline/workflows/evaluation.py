"""`rcnn evaluate --model` and `--detections`: evaluating a file on the project's dataset, or on another."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.config.loader import load_settings, parse_overrides
from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.loader import load_dataset
from rcnn.datasets.results import read_coco_results
from rcnn.datasets.types import Dataset, Sample
from rcnn.engine.progress import format_count
from rcnn.inference.evaluation import evaluate_on_samples, log_unmatched_classes, select_evaluation_samples
from rcnn.inference.metrics import Metrics, create_metrics
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.structures import Detections
from rcnn.stages.evaluate import compute_pr_curves, evaluate_detections
from rcnn.stages.ops.boxes import as_boxes
from rcnn.workflows.detection import load_detector

logger = logging.getLogger(__name__)


def evaluate_model(model: str, *, split: str | None, **options: Any) -> Metrics:
    """Return the metrics of a model file or `voc`. `options` are the arguments of `Experiment`."""
    dataset, samples = _load_split(split, options, require_images=True)
    overrides = {key: value for key, value in options["settings"].items() if not key.startswith("data.")}
    detector = load_detector(model, settings=overrides, device=options["device"], jobs=options["jobs"])
    return evaluate_on_samples(detector, samples, dataset.classes)


def evaluate_results_file(path: Path, *, split: str | None, **options: Any) -> Metrics:
    """Return the metrics of a COCO results file. A class without detections has an AP of 0."""
    dataset, samples = _load_split(split, options, require_images=False)
    results = read_coco_results(path, dataset, samples)
    label_indices = {name: index for index, name in enumerate(dataset.classes)}
    result_labels = {label for rows in results.values() for label, _, _ in rows}
    log_unmatched_classes("the detections", sorted(result_labels - label_indices.keys()))
    if other_image_ids := results.keys() - {sample.image_id for sample in samples}:
        logger.info(
            f"Detections in {format_count(len(other_image_ids), 'image')} outside this split "
            "are ignored; see --split."
        )
    detections = []
    for sample in samples:
        rows = [row for row in results.get(sample.image_id, ()) if row[0] in label_indices]
        boxes = as_boxes([box for _, box, _ in rows])
        labels = np.array([label_indices[label] for label, _, _ in rows], np.int64)
        detections.append(Detections(boxes, labels, np.array([score for _, _, score in rows])))
    truths = [create_ground_truth(sample, dataset.classes) for sample in samples]
    summary = evaluate_detections(detections, truths, dataset.classes)
    return create_metrics(summary, compute_pr_curves(detections, truths))


def _load_split(
    split: str | None, options: dict[str, Any], *, require_images: bool
) -> tuple[Dataset, Sequence[Sample]]:
    """Return the dataset `options["data"]`, or else the project's, and its evaluation split."""
    _, settings = load_settings(
        preset=options["preset"], config=options["config"], overrides=options["settings"]
    )
    project_path = settings.data.path
    path = options["data"] or project_path
    if path is None:
        raise RcnnError("Name the labeled dataset with --data PATH.")
    # The project's data.test and data.format apply only to its own dataset.
    if project_path is None or Path(project_path).resolve() == Path(path).resolve():
        split = split or settings.data.test
    else:
        given = parse_overrides(options["settings"])
        settings = settings.with_overrides({"data.format": "auto"} | given)
    dataset = load_dataset(Path(path), format=settings.data.format, require_images=require_images)
    return dataset, select_evaluation_samples(dataset, split, dataset_name=path)
