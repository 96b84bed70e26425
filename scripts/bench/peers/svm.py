"""Hard-negative mining on the paper's refit schedule, with scikit-learn's LinearSVC."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.svm import select_negatives
from scripts.bench.workload import Workload


class LinearModels(NamedTuple):
    """The `(classes, d)` weights for unscaled features, and the `(classes,)` bias."""

    weights: np.ndarray
    bias: np.ndarray


def setup_paper_schedule(workload: Workload) -> Callable[[], LinearModels]:
    """One pass scores all classes at once. Images are read, and classes are refitted, on all cores."""
    # rcnn's process imports this module too, and scikit-learn would add to its peak memory.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    warnings.simplefilter("ignore", ConvergenceWarning)
    settings = workload.settings.svm
    images = workload.load_pool5_regions()
    jobs = workload.jobs
    labels = np.arange(len(workload.classes))

    @limit_blas_threads()
    def train() -> LinearModels:
        scale = np.float32(compute_feature_scale(images, mean_norm=settings.feature_norm, jobs=jobs))

        def read_positives(index: int) -> tuple[np.ndarray, np.ndarray]:
            image = images[index]
            return image.features.read_rows(image.ground_truth_indices) * scale, image.ground_truth.labels

        columns = zip(*thread_map(read_positives, range(len(images)), jobs), strict=True)
        positives, positive_labels = map(np.concatenate, columns)
        weights = np.zeros((len(labels), positives.shape[1]), np.float32)
        bias = np.zeros(len(labels), np.float32)
        negative_cache: dict[int, list[np.ndarray]] = {label: [] for label in np.unique(positive_labels)}
        new_negative_counts = np.zeros(len(labels), int)

        def find_hard_negatives(index: int) -> dict[int, np.ndarray]:
            image = images[index]
            is_hard = image.features.compute_scores(weights * scale) + bias > settings.hard_above
            is_hard &= select_negatives(image, labels, iou_threshold=settings.negative_iou)
            return {
                label: image.features.read_rows(np.flatnonzero(is_hard[:, label])) * scale
                for label in negative_cache
            }

        def refit_class(label: int) -> None:
            class_positives = positives[positive_labels == label]
            features = np.concatenate([class_positives, *negative_cache[label]])
            signs = np.where(np.arange(len(features)) < len(class_positives), 1, -1)
            model = LinearSVC(
                loss="hinge",
                C=settings.c,
                class_weight={1: settings.positive_weight, -1: 1},
                intercept_scaling=settings.bias_feature,
                random_state=0,
            ).fit(features, signs)
            weights[label] = model.coef_[0]
            bias[label] = model.intercept_[0]
            negatives = features[len(class_positives) :]
            is_retained = negatives @ weights[label] + bias[label] >= settings.evict_below
            negative_cache[label] = [negatives[is_retained]]
            new_negative_counts[label] = 0

        # The first image is a batch by itself, and each later batch has one image per thread.
        for indices in np.split(np.arange(len(images)), range(1, len(images), jobs)):
            for hard_negatives in thread_map(find_hard_negatives, indices.tolist(), jobs):
                for label, features in hard_negatives.items():
                    negative_cache[label].append(features)
                    new_negative_counts[label] += len(features)
            is_first_or_last = indices[0] == 0 or indices[-1] == len(images) - 1
            refit_threshold = 1 if is_first_or_last else settings.refit_after
            list(thread_map(refit_class, np.flatnonzero(new_negative_counts >= refit_threshold), jobs))
        return LinearModels(weights * scale, bias)

    return train
