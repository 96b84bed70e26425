"""Box regression that loads all examples into memory, and fits one scikit-learn Ridge per class."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from sklearn.linear_model import Ridge

from rcnn.stages.common.threads import thread_map
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.regress import select_examples
from scripts.bench.workload import Workload


def setup_ridge(workload: Workload) -> Callable[[], np.ndarray]:
    settings = workload.settings.regress
    images = workload.load_pool5_regions()
    jobs = workload.jobs

    def train() -> np.ndarray:
        """Return the `(classes, 4, d)` weights for unscaled features."""
        scale = np.float32(compute_feature_scale(images, mean_norm=settings.feature_norm, jobs=jobs))

        def load_examples(index: int) -> dict[int, tuple[np.ndarray, np.ndarray]]:
            image = images[index]
            return {
                label: (image.features.read_rows(examples.regions) * scale, examples.targets)
                for label, examples in select_examples(image, iou_threshold=settings.min_iou).items()
            }

        examples_by_label = defaultdict(list)
        for image_examples in thread_map(load_examples, range(len(images)), jobs):
            for label, (features, targets) in image_examples.items():
                examples_by_label[label].append((features, targets))
        weights = np.zeros((len(workload.classes), 4, features.shape[1]), np.float32)
        for label, examples in examples_by_label.items():
            features, targets = map(np.concatenate, zip(*examples, strict=True))
            weights[label] = Ridge(alpha=settings.ridge, copy_X=False).fit(features, targets).coef_ * scale
        return weights

    return train
