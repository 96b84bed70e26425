"""The training images that are withheld from a network so that its scores can be calibrated on them."""

import math
from collections import Counter
from collections.abc import Sequence

from rcnn.datasets.split_names import hash_name, strip_augmentation_suffix
from rcnn.datasets.types import Sample

# A tenth of the images is withheld, and up to a quarter where that is fewer than TARGET_IMAGE_COUNT.
MIN_FRACTION = 0.1
MAX_FRACTION = 0.25
TARGET_IMAGE_COUNT = 50
MAX_IMAGE_COUNT = 100


def select_calibration_indices(samples: Sequence[Sample]) -> list[int]:
    """Return the ascending indices of the calibration images among the training `samples`.

    Images are ranked by a hash of their file name, so adding images changes few choices. Augmented copies
    of an image stay together, and each class keeps at least half of its images outside the selection.
    """
    target_count = min(TARGET_IMAGE_COUNT, math.floor(MAX_FRACTION * len(samples)))
    target_count = min(max(target_count, math.floor(MIN_FRACTION * len(samples))), MAX_IMAGE_COUNT)
    groups: dict[str, list[int]] = {}
    for index, sample in enumerate(samples):
        groups.setdefault(strip_augmentation_suffix(sample.name), []).append(index)

    image_counts = _count_images_per_class(samples)
    selected_counts: Counter[str] = Counter()
    selected: list[int] = []
    for name in sorted(groups, key=lambda name: hash_name(name, salt="calibration")):
        if len(selected) >= target_count:
            break
        counts = selected_counts + _count_images_per_class([samples[index] for index in groups[name]])
        if all(2 * count <= image_counts[label] for label, count in counts.items()):
            selected_counts = counts
            selected += groups[name]
    return sorted(selected)


def _count_images_per_class(samples: Sequence[Sample]) -> Counter[str]:
    return Counter(
        label for sample in samples for label in {item.label for item in sample.objects if not item.crowd}
    )
