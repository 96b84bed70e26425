"""Bounding-box regression: one ridge regressor per class, from a region's features to its object's box.

1. A region is an example of a class if its best-matching object has that class, at an IoU above
   `regress.min_iou`.
2. Its four targets are the deltas from the region P to the object G, in terms of centers and sizes:
   (Gx - Px) / Pw, (Gy - Py) / Ph, log(Gw / Pw) and log(Gh / Ph).
3. Ridge regression minimizes |Xw + b - y|² + lambda |w|², with the features X scaled to a fixed mean norm.

The paper whitens the targets before the fit, and inverts that afterward. Ridge regression is linear in its
targets and penalizes all four equally, so the two steps cancel, and both are omitted.

A plugin's regressor replaces step 3: see `training/estimator_regression.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import RegressSettings
from rcnn.stages.common.structures import LabeledRegions
from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.stages.ops.box_coder import encode_boxes
from rcnn.stages.ops.boxes import find_best_matches
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.ops.regressor import Regressor
from rcnn.stages.training.ridge import ImageExamples, compute_concurrency, fit_ridge


def select_examples(image: LabeledRegions, *, iou_threshold: float) -> dict[int, ImageExamples]:
    """Return, by label, the regions above `iou_threshold` with their best object, and their target deltas."""
    object_indices, ious = find_best_matches(image.boxes, image.ground_truth.boxes)
    regions = np.flatnonzero(ious > iou_threshold)
    labels = image.ground_truth.labels[object_indices[regions]]
    targets = encode_boxes(image.boxes[regions], image.ground_truth.boxes[object_indices[regions]])
    return {
        label: ImageExamples(image.features, regions[labels == label], targets[labels == label])
        for label in np.unique(labels).tolist()
    }


@limit_blas_threads()
def train_regressor(
    images: Sequence[LabeledRegions],
    labels: Sequence[int],
    settings: RegressSettings,
    *,
    jobs: int = 1,
    on_progress: Callable[[], None] = lambda: None,
) -> Regressor:
    """Return a regressor with one row per class in `labels`. A class without examples gets zeros.

    Classes are independent, so slices of the labels may be trained on different machines and joined by
    `concatenate_regressors`. The result is independent of `jobs`.
    """
    min_ridge = np.finfo(np.float32).eps * settings.feature_norm**2
    if settings.ridge < min_ridge:
        raise RcnnError(
            f"regress.ridge must exceed {min_ridge:.1g} for a stable fit, got {settings.ridge:g}."
        )
    # Scaling the features by s is equivalent to dividing the penalty by s².
    alpha = settings.ridge / compute_feature_scale(images, mean_norm=settings.feature_norm, jobs=jobs) ** 2

    examples = _collect_examples(images, labels, settings, jobs, on_progress)
    feature_count = images[0].features.read_rows(np.arange(0)).shape[1]
    weights = np.zeros((len(labels), 4, feature_count), np.float32)
    bias = np.zeros((len(labels), 4), np.float32)
    on_read = _spread_progress(on_progress, len(images), sum(map(len, examples.values())))

    def get_concurrency(label: int) -> int:
        return min(compute_concurrency(examples[label], feature_count), jobs)

    def fit_class(label: int) -> None:
        row = labels.index(label)
        weights[row], bias[row] = fit_ridge(examples[label], alpha=alpha, jobs=jobs, on_read=on_read)

    # Classes are fitted in parallel, but the larger they are, the fewer at a time.
    for concurrency, group in groupby(sorted(examples, key=get_concurrency), key=get_concurrency):
        list(thread_map(fit_class, group, concurrency))
    return Regressor(weights, bias)


@limit_blas_threads()
def train_plugin_regressor(
    images: Sequence[LabeledRegions],
    labels: Sequence[int],
    settings: RegressSettings,
    fit_class: Callable[[int, list[ImageExamples], float], tuple[np.ndarray, np.ndarray, np.ndarray | None]],
    *,
    jobs: int = 1,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Regressor, dict[int, np.ndarray]]:
    """Return what `train_regressor` does, and the archives of the nonlinear estimators by label.

    `fit_class` maps a label, its examples and the feature scale to weights, a bias and an archive or None.
    """
    scale = compute_feature_scale(images, mean_norm=settings.feature_norm, jobs=jobs)
    examples = _collect_examples(images, labels, settings, jobs, on_progress)
    feature_count = images[0].features.read_rows(np.arange(0)).shape[1]
    weights = np.zeros((len(labels), 4, feature_count), np.float32)
    bias = np.zeros((len(labels), 4), np.float32)
    archives = {}
    on_fit = _spread_progress(on_progress, len(images), len(examples))
    fits = thread_map(lambda label: fit_class(label, examples[label], scale), sorted(examples), jobs)
    for label, fit in zip(sorted(examples), fits, strict=True):
        row = labels.index(label)
        weights[row], bias[row], archive = fit
        if archive is not None:
            archives[label] = archive
        on_fit()
    return Regressor(weights, bias), archives


def concatenate_regressors(shards: Sequence[Regressor]) -> Regressor:
    """Join the regressors of consecutive slices of the labels."""
    weights = np.concatenate([shard.weights for shard in shards])
    return Regressor(weights, np.concatenate([shard.bias for shard in shards]))


def count_progress_steps(image_count: int) -> int:
    """Return how often `train_regressor` calls `on_progress`."""
    return 2 * image_count


def _collect_examples(
    images: Sequence[LabeledRegions],
    labels: Sequence[int],
    settings: RegressSettings,
    jobs: int,
    on_progress: Callable[[], None],
) -> dict[int, list[ImageExamples]]:
    select = partial(select_examples, iou_threshold=settings.min_iou)
    examples: dict[int, list[ImageExamples]] = {}
    for image_examples in thread_map(lambda index: select(images[index]), range(len(images)), jobs):
        for label in image_examples.keys() & labels:
            examples.setdefault(label, []).append(image_examples[label])
        on_progress()
    return examples


def _spread_progress(on_progress: Callable[[], None], step_count: int, call_count: int) -> Callable[[], None]:
    """Return a function whose `call_count` calls make `step_count` calls of `on_progress` in total."""
    steps_per_call = iter(np.diff(np.linspace(0, step_count, max(call_count, 1) + 1, dtype=int)))

    def report_progress() -> None:
        for _ in range(next(steps_per_call)):
            on_progress()

    if not call_count:
        report_progress()
    return report_progress
