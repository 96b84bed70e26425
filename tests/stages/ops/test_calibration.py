import numpy as np
import pytest
from scipy.special import expit

from rcnn.stages.ops.calibration import (
    LOG_ODDS_PRIOR,
    MARGIN_PRIOR,
    SLOPE_BOUNDS,
    CalibrationExamples,
    fit_sigmoids,
)
from rcnn.stages.ops.classifier import Classifier, compute_log_odds


def test_fit_sigmoids_recovers_parameters_and_pools_classes_without_examples():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=20_000)
    scores = rng.normal(-0.8, 0.4, 20_000)
    targets = rng.random(20_000) < expit(
        np.array([6, 10])[labels] * (scores - np.array([-0.3, -0.6])[labels])
    )
    slope, midpoint = fit_sigmoids([CalibrationExamples(labels, scores, targets)], 3, MARGIN_PRIOR)
    assert slope[:2] == pytest.approx([6, 10], rel=0.08)
    assert midpoint == pytest.approx([-0.3, -0.6, -0.45], abs=0.03)


@pytest.mark.parametrize("direction", [1, -1])
def test_fit_sigmoids_bounds_slopes_for_separable_scores(direction):
    targets = np.arange(500) < 50
    slope, _ = fit_sigmoids(
        [CalibrationExamples(np.zeros(500, int), direction * (targets - 0.5), targets)], 1, MARGIN_PRIOR
    )
    assert 0.999 * SLOPE_BOUNDS[0] < slope[0] < SLOPE_BOUNDS[1]


def test_fit_sigmoids_stays_near_the_softmax_prior_despite_low_scoring_true_positives():
    # A few calibration images, in which the softmax misses three of ten objects.
    scores = np.concatenate([[-9, -9, -8], np.linspace(3, 8, 7), np.linspace(-10, 0, 40)])
    examples = [CalibrationExamples(np.zeros(50, int), scores, np.arange(50) < 10)]
    [slope], [midpoint] = fit_sigmoids(examples, 1, LOG_ODDS_PRIOR)
    assert 2 / 3 < slope / LOG_ODDS_PRIOR.mean.slope < 1
    assert midpoint == pytest.approx(LOG_ODDS_PRIOR.mean.midpoint, abs=1)
    # The outliers would flatten the sigmoid under a prior as wide as that of the SVMs.
    [wide_slope], _ = fit_sigmoids(examples, 1, MARGIN_PRIOR._replace(mean=LOG_ODDS_PRIOR.mean))
    assert wide_slope < slope / 2


def test_fit_sigmoids_overrides_the_softmax_prior_with_thousands_of_examples():
    rng = np.random.default_rng(0)
    scores = rng.normal(-1, 4, 5000)
    targets = rng.random(5000) < expit(0.5 * (scores + 1))
    examples = [CalibrationExamples(np.zeros(5000, int), scores, targets)]
    [slope], [midpoint] = fit_sigmoids(examples, 1, LOG_ODDS_PRIOR)
    assert slope == pytest.approx(0.5, rel=0.1)
    assert midpoint == pytest.approx(-1, abs=0.2)


def test_calibrate_scores_increases_strictly_without_saturating():
    classifier = Classifier(None, None, None, None, np.array([SLOPE_BOUNDS[1]]), np.array([-0.5]))
    scores = np.linspace(-30, 30, 200_001, dtype=np.float32)
    probabilities = classifier.calibrate_scores(np.append(scores, np.nextafter(scores[-1], 99)), 0)
    assert (np.diff(probabilities) > 0).all()
    assert probabilities[0] > 0 and probabilities[-1] < 1


def test_compute_log_odds_handles_one_class_and_large_logits():
    assert compute_log_odds(np.array([[1.0, 4.0]])).tolist() == [[3.0]]
    assert compute_log_odds(np.array([[0.0, 900.0, -900.0]])).tolist() == [[900.0, -1800.0]]
