from functools import partial

import numpy as np
import pytest
from labeled_images import detect_objects, generate_image, generate_images
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import PluginError
from rcnn.stages.common.settings import SvmSettings
from rcnn.stages.ops.boxes import box_iou
from rcnn.stages.ops.detection_matching import match_detections
from rcnn.stages.ops.estimator_archive import load_estimator
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.ops.nonlinear import NonlinearClassifier
from rcnn.stages.svm import SvmTrainer, build_classifier, group_labels
from rcnn.stages.training import estimator_mining, hard_negatives
from rcnn.stages.training.estimator_mining import MiningEstimator

IMAGES = generate_images(40, class_count=1, noise=0.6)


class ScaledLogistic(ClassifierMixin, BaseEstimator):
    def __init__(self, gain=1.0, offset=0.0):
        self.gain = gain
        self.offset = offset

    def fit(self, rows, targets):
        self.model_ = LogisticRegression(alpha=20).fit(rows, targets)
        return self

    def decision_function(self, rows):
        return self.gain * self.model_.decision_function(rows) + self.offset


@pytest.fixture(autouse=True)
def use_small_cache(monkeypatch):
    monkeypatch.setattr(estimator_mining, "BASE_CAPACITY", 600)
    monkeypatch.setattr(hard_negatives, "MAX_NEGATIVES_PER_ROUND", 200)


def fit_classifier(estimator, images=IMAGES, *, jobs=1, **overrides):
    plugin = Component("mine", "classifier", lambda: estimator, {})
    settings = SvmSettings(**{"classifier": plugin, "background": False} | overrides)
    create_svm = partial(MiningEstimator, class_names=["cat"])
    shard = SvmTrainer(images, 1, settings, create_svm=create_svm, jobs=jobs).train(group_labels(1, settings))
    classifier, log = build_classifier([shard], 1)
    estimators = {
        svm.label: load_estimator(svm.archive, plugin) for svm in shard.svms if svm.archive is not None
    }
    return NonlinearClassifier(**vars(classifier), estimators=estimators), log


def test_mining_approaches_the_fit_to_all_negatives_with_a_bounded_cache_and_few_refits():
    images = generate_images(100, class_count=1)
    scale = compute_feature_scale(images, mean_norm=20)
    positives = np.concatenate([image.features.values[image.ground_truth_indices] for image in images])
    negatives = np.concatenate(
        [
            image.features.values[(box_iou(image.boxes, image.ground_truth.boxes) < 0.3).all(1)]
            for image in images
        ]
    )
    rows = np.concatenate([positives, negatives])
    targets = np.arange(len(rows)) < len(positives)
    expected = LogisticRegression(alpha=100).fit(rows * scale, targets).decision_function(rows * scale)

    def compute_error(**overrides):
        classifier, log = fit_classifier(LogisticRegression(alpha=100), images, **overrides)
        assert not classifier.estimators
        assert log["refit_negatives"].max() < len(negatives) / 8
        assert len(log["refit_class"]) <= np.log2(len(images)) + 2
        return np.abs(rows @ classifier.weights[0] + classifier.bias - expected)[targets].mean()

    assert compute_error() < compute_error(negatives="random") / 2


def test_mining_and_calibration_are_invariant_to_the_scale_of_the_scores():
    expected, expected_log = fit_classifier(ScaledLogistic())
    actual, log = fit_classifier(ScaledLogistic(gain=1000, offset=-5000))
    assert log["refit_ranking_error"][0] == 0.5
    assert log["refit_ranking_error"] == pytest.approx(expected_log["refit_ranking_error"], abs=1e-3)
    assert log["hardest_box"] == pytest.approx(expected_log["hardest_box"])
    assert detect_objects(actual, IMAGES[3]).scores == pytest.approx(
        detect_objects(expected, IMAGES[3]).scores, abs=0.01
    )


@pytest.mark.parametrize("estimator", [LogisticRegression(), KNeighborsClassifier(), GaussianNB()], ids=repr)
def test_scores_are_calibrated_and_background_model_keeps_objects_on_unseen_images(estimator):
    classifier, _ = fit_classifier(estimator, background=True)
    scores = []
    matches = []
    discarded_objects = []
    for image in generate_images(80, class_count=1, seed=1, noise=0.6):
        detections = detect_objects(classifier, image)
        scores += detections.scores.tolist()
        matches += match_detections(detections, image.ground_truth).tolist()
        discarded_objects += classifier.classify(image.features)[1][image.ground_truth_indices].tolist()
    scores, matches = (np.array(values)[np.array(matches) >= 0] for values in (scores, matches))
    assert scores[scores > 0.3].mean() == pytest.approx(matches[scores > 0.3].mean(), abs=0.15)
    assert matches[scores > 0.3].sum() > 0.7 * matches.sum()
    assert np.mean(discarded_objects) < 0.03


def test_mining_is_independent_of_jobs():
    estimator = LinearSVC(dual=True, C=0.001)
    expected, expected_log = fit_classifier(estimator, IMAGES[:16], background=True)
    classifier, log = fit_classifier(estimator, IMAGES[:16], background=True, jobs=3)
    np.testing.assert_equal(vars(classifier), vars(expected))
    np.testing.assert_equal(log, expected_log)


@pytest.mark.parametrize("proposal_count", [0, 80], ids=["no negatives", "constant scores"])
def test_degenerate_training_gives_finite_scores_and_discards_nothing(proposal_count):
    image = generate_image(np.random.default_rng(0), [0], proposals=proposal_count)
    classifier, _ = fit_classifier(DummyClassifier(), [image], background=True)
    assert np.isfinite(detect_objects(classifier, IMAGES[1]).scores).all()
    assert not classifier.classify(IMAGES[1].features)[1].any()


def test_errors_name_the_plugin_and_the_class():
    with pytest.raises(PluginError, match="Class cat: The classifier plugin 'mine' returned NaN"):
        fit_classifier(ScaledLogistic(offset=np.nan))
