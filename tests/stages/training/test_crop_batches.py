import numpy as np
import pytest

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import FinetuneSettings
from rcnn.stages.training.crop_batches import ExampleSampler, get_region_indices

SETTINGS = FinetuneSettings()


def test_example_sampler_is_uniform_over_positives_and_over_background():
    images = [np.array(labels, int) for labels in ([], [0, 2, -1, 0, 0, 0, 0], [-1], [1, 1, 0, 3], [0, 0])]
    sampler = ExampleSampler(images, SETTINGS)
    examples = np.concatenate([sampler.sample_batch(step) for step in range(200)])
    for index, labels in enumerate(images):
        counts = np.bincount(
            get_region_indices(examples[examples["image"] == index], labels), minlength=len(labels)
        )
        expected = np.select([labels > 0, labels == 0], [200 * 32 / 4, 200 * 96 / 8])
        np.testing.assert_allclose(counts, expected, rtol=0.1)
    assert examples["mirrored"].mean() == pytest.approx(0.5, abs=0.02)
    assert sampler.sample_batch(7)["positive"].tolist() == [True] * 32 + [False] * 96


def test_sample_batch_depends_only_on_seed_and_step():
    images = [np.arange(50) % 3]
    batch = ExampleSampler(images, SETTINGS).sample_batch(3)
    assert np.array_equal(batch, ExampleSampler(images, SETTINGS).sample_batch(3))
    assert not np.array_equal(batch, ExampleSampler(images, SETTINGS).sample_batch(4))
    assert not np.array_equal(batch, ExampleSampler(images, FinetuneSettings(seed=1)).sample_batch(3))


@pytest.mark.parametrize(
    ("images", "message"), [([], "no objects"), ([[0, -1]], "no objects"), ([[1, -1]], "proposals.limit")]
)
def test_example_sampler_requires_positives_and_background(images, message):
    with pytest.raises(RcnnError, match=message):
        ExampleSampler(map(np.array, images), SETTINGS)
