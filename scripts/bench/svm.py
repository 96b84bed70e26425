"""The SVM stage on pool5, compared with LinearSVC: on the paper's schedule, and as `svm.solver=liblinear`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rcnn.stages.common.structures import ArrayFeatures, LabeledRegions
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.svm import SvmTrainer, build_classifier, group_labels, select_negatives
from rcnn.store.hdf5 import read_arrays
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.peers.svm import LinearModels, setup_paper_schedule
from scripts.bench.results import API_NAME, Comparison, compare_with_peers
from scripts.bench.workload import Workload

IMAGE_COUNT = 20
OBJECTIVE_TOLERANCE = 0.01
# The paper's schedule has no background SVM.
SETTINGS = {"svm.layer": "pool5", "svm.background": "false"}


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(IMAGE_COUNT * scale).with_settings(SETTINGS)
    workload = spec.create_workload("svm")
    api = measure_function(API_NAME, setup_rcnn, workload)
    peers = [(measure_function("the paper's schedule", setup_paper_schedule, workload), 8)]
    if scale == 1:  # This peer is the slower of the two.
        settings = workload.settings.with_overrides({"svm.solver": "liblinear"})
        liblinear = measure_function("svm.solver=liblinear", setup_rcnn, replace(workload, settings=settings))
        peers.append((liblinear, 3))
    commands = spec.measure_stage_commands("svm")

    arrays = read_arrays(spec.build_artifacts("svm")[0], "classifier")
    stored = LinearModels(arrays["weights"], arrays["bias"])
    rcnn_models = [api.result, stored, stored]
    objectives = _compute_objectives(workload, [*rcnn_models, *(peer.result for peer, _ in peers)])
    paper_objectives = objectives[len(rcnn_models)]
    max_excesses = (objectives / paper_objectives - 1).max(axis=1)
    rows = compare_with_peers(
        [api, *commands],
        peers,
        results=[
            f"mean objective {class_objectives.mean():.5f}, worst class {excess:+.2%}"
            for class_objectives, excess in zip(objectives, max_excesses, strict=True)
        ],
        targets={f"each class within {OBJECTIVE_TOLERANCE:.0%}": max_excesses[0] <= OBJECTIVE_TOLERANCE},
    )
    yield Comparison(f"SVMs on pool5, {len(workload.classes)} classes, {len(workload.samples)} images", rows)


def setup_rcnn(workload: Workload) -> Callable[[], LinearModels]:
    settings = workload.settings.svm
    class_count = len(workload.classes)

    def train(images: Sequence[LabeledRegions]) -> LinearModels:
        trainer = SvmTrainer(images, class_count, settings, jobs=workload.jobs)
        classifier, _ = build_classifier([trainer.train(group_labels(class_count, settings))], class_count)
        return LinearModels(classifier.weights, classifier.bias)

    images = workload.load_pool5_regions()
    warmup_features = np.random.default_rng(0).random((len(images[0].boxes), 8), np.float32)
    train([replace(images[0], features=ArrayFeatures(warmup_features))] * 2)
    return lambda: train(images)


def _compute_objectives(workload: Workload, models: Sequence[LinearModels]) -> np.ndarray:
    """Return the `(len(models), classes)` SVM objectives over all negatives, mined or not."""
    settings = workload.settings.svm
    images = workload.load_pool5_regions()
    labels = np.arange(len(workload.classes))
    weights, bias = map(np.stack, zip(*models, strict=True))
    losses = np.zeros(bias.shape)
    for image in images:
        scores = image.features.compute_scores(np.concatenate(weights)).reshape(-1, *bias.shape) + bias
        is_negative = select_negatives(image, labels, iou_threshold=settings.negative_iou)[:, None]
        is_positive = (image.ground_truth.labels[:, None] == labels)[:, None]
        negative_losses = np.maximum(1 + scores, 0) * is_negative
        positive_losses = np.maximum(1 - scores[image.ground_truth_indices], 0) * is_positive
        losses += negative_losses.sum(axis=0) + settings.positive_weight * positive_losses.sum(axis=0)
    scale = compute_feature_scale(images, mean_norm=settings.feature_norm, jobs=workload.jobs)
    squared_norms = np.square(weights / scale).sum(axis=2) + np.square(bias / settings.bias_feature)
    return squared_norms / 2 + settings.c * losses
