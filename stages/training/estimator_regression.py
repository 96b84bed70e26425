"""Box regression of one class with the estimator of a plugin, in bounded memory."""

from collections.abc import Sequence

import numpy as np

from rcnn.stages.common.component import Component
from rcnn.stages.training.estimator_fitting import extract_linear_model, fit_estimator, fit_semaphore
from rcnn.stages.training.estimator_validation import store_estimator
from rcnn.stages.training.ridge import ImageExamples

# A class whose float32 features exceed this is trained on a random sample of its examples.
MAX_FEATURE_BYTES = 2**28
# The boxes of a class with fewer examples are not regressed. Many estimators reject so few.
MIN_EXAMPLE_COUNT = 10


def fit_box_estimator(
    label: int,
    examples: Sequence[ImageExamples],
    scale: float,
    *,
    plugin: Component,
    class_names: Sequence[str],
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return `(4, d)` weights, a `(4,)` bias and None, or zeros and the archive of a nonlinear estimator."""
    feature_count = examples[0].features.read_rows(np.arange(0)).shape[1]
    zeros = np.zeros((4, feature_count), np.float32), np.zeros(4, np.float32)
    targets = np.concatenate([image.targets for image in examples])
    if len(targets) < MIN_EXAMPLE_COUNT:
        return *zeros, None
    is_sampled = np.random.default_rng(0).permutation(len(targets)) < MAX_FEATURE_BYTES // (4 * feature_count)
    masks = np.split(is_sampled, np.cumsum([len(image.regions) for image in examples[:-1]], dtype=int))
    with fit_semaphore:
        rows = np.concatenate(
            [
                image.features.read_rows(image.regions[mask])
                for image, mask in zip(examples, masks, strict=True)
                if mask.any()
            ]
        )
        subject = f"Class {class_names[label]}"
        fitted = fit_estimator(plugin, rows, targets[is_sampled], scale=scale, subject=subject)
        if linear := extract_linear_model(fitted, rows):
            return *linear, None
        return *zeros, store_estimator(fitted, rows[:MIN_EXAMPLE_COUNT])
