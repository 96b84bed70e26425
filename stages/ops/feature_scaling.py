"""The global factor that scales features to the mean norm for which the paper chose C and lambda."""

from collections.abc import Sequence

import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.structures import LabeledRegions
from rcnn.stages.common.threads import thread_map

# Norms vary by about a third, so this sample estimates their mean to within a few percent.
SAMPLED_IMAGE_COUNT = 100
SAMPLED_REGIONS_PER_IMAGE = 8


def compute_feature_scale(images: Sequence[LabeledRegions], *, mean_norm: float, jobs: int = 1) -> float:
    """Return the factor that gives a fixed random sample of the regions a mean L2 norm of `mean_norm`."""

    def sample_norms(index: int) -> np.ndarray:
        image = images[index]
        regions = np.random.default_rng(index).permutation(len(image.boxes))[:SAMPLED_REGIONS_PER_IMAGE]
        return np.linalg.norm(image.features.read_rows(np.sort(regions)), axis=1)

    image_indices = np.random.default_rng(0).permutation(len(images))[:SAMPLED_IMAGE_COUNT].tolist()
    norms = np.concatenate([np.empty(0), *thread_map(sample_norms, image_indices, jobs)])
    if not 0 < norms.sum() < np.inf:
        raise RcnnError(
            "The training images have no regions, or features that are all zero or not finite. "
            "Check backbone.weights and, after fine-tuning, try a lower finetune.rate."
        )
    return float(mean_norm / norms.mean())
