from pathlib import Path

import numpy as np
import pytest

from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.datasets.types import LabeledObject, Sample


def make_sample(name, labels=("cat",)):
    objects = tuple(LabeledObject(label, (0, 0, 5, 5)) for label in labels)
    return Sample(name, Path(name), 10, 10, (), objects, name)


@pytest.mark.parametrize(
    ("image_count", "expected_count"), [(1, 0), (3, 0), (20, 5), (160, 40), (500, 50), (800, 80), (5000, 100)]
)
def test_select_calibration_indices_count(image_count, expected_count):
    samples = [make_sample(f"{index}.jpg") for index in range(image_count)]
    assert len(set(select_calibration_indices(samples))) == expected_count


@pytest.mark.parametrize("seed", range(10))
def test_select_calibration_indices_leaves_half_of_each_class(seed):
    rng = np.random.default_rng(seed)
    labels = [set(map(str, rng.zipf(1.5, rng.integers(3)))) for _ in range(40)]
    samples = [make_sample(f"{seed}-{index}.jpg", names) for index, names in enumerate(labels)]
    selected = select_calibration_indices(samples)
    assert selected
    for label in set().union(*labels):
        assert 2 * sum(label in labels[index] for index in selected) <= sum(
            label in names for names in labels
        )


def test_select_calibration_indices_keeps_augmented_copies_together():
    samples = [make_sample(f"{source}_jpg.rf.{copy}.jpg") for source in range(20) for copy in range(3)]
    assert set(np.bincount(np.array(select_calibration_indices(samples)) // 3)) == {0, 3}


def test_select_calibration_indices_is_stable_when_images_are_added():
    samples = [make_sample(f"{index}.jpg") for index in range(400)]
    assert {index for index in select_calibration_indices(samples) if index < 300} <= set(
        select_calibration_indices(samples[:300])
    )
