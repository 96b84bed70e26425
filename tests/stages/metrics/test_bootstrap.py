import numpy as np
import pytest

from rcnn.stages.metrics import bootstrap
from rcnn.stages.metrics.bootstrap import ClassMatches, compute_map_interval, compute_resampled_ap
from rcnn.stages.metrics.voc import compute_voc_ap
from rcnn.stages.ops.detection_matching import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE


def generate_matches(image_count, seed=0, label_probabilities=(0.4, 0.5, 0.1)):
    rng = np.random.default_rng(seed)
    image_indices = np.repeat(np.arange(image_count), 3)
    match_labels = rng.choice(
        [TRUE_POSITIVE, FALSE_POSITIVE, IGNORED], len(image_indices), p=label_probabilities
    )
    object_counts = np.bincount(image_indices[match_labels == TRUE_POSITIVE], minlength=image_count)
    if label_probabilities[1]:
        object_counts += rng.integers(2, size=image_count)
    return ClassMatches(rng.random(len(image_indices)), match_labels, image_indices, object_counts)


@pytest.mark.parametrize("seed", range(5))
def test_compute_resampled_ap_matches_ap_of_repeated_images(seed):
    matches = generate_matches(12, seed)
    image_weights = np.random.default_rng(seed).multinomial(12, np.full(12, 1 / 12), 40)
    expected = []
    for weights in image_weights:
        rows = np.repeat(np.arange(len(matches.scores)), weights[matches.image_indices])
        object_count = weights @ matches.object_counts
        expected.append(compute_voc_ap(matches.scores[rows], matches.match_labels[rows], object_count)[0])
    assert compute_resampled_ap(matches, image_weights.astype(float)) == pytest.approx(expected)


def test_compute_map_interval_is_deterministic_contains_ap_and_narrows_with_more_images():
    widths = []
    for image_count in (30, 480):
        matches = generate_matches(image_count)
        interval = compute_map_interval([matches])
        ap, _ = compute_voc_ap(matches.scores, matches.match_labels, matches.object_counts.sum())
        assert interval == compute_map_interval([matches])
        assert interval["reliable"] and interval["low"] < ap < interval["high"]
        widths.append(interval["high"] - interval["low"])
    assert widths[1] < widths[0] / 2


def test_compute_map_interval_is_unreliable_for_tiny_sets_and_zero_width():
    assert not compute_map_interval([generate_matches(3)])["reliable"]
    perfect = compute_map_interval([generate_matches(40, label_probabilities=(1, 0, 0))])
    assert (perfect["low"], perfect["high"], perfect["reliable"]) == (1, 1, False)


def test_compute_map_interval_is_none_for_large_and_empty_sets():
    assert compute_map_interval([generate_matches(bootstrap.MAX_IMAGE_COUNT + 1)]) is None
    assert compute_map_interval([]) is None
