from dataclasses import replace

import numpy as np
import pytest
from labeled_images import detect_objects, generate_image, generate_images
from random_boxes import create_truth
from scipy.special import softmax
from sklearn.svm import LinearSVC

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import SvmSettings
from rcnn.stages.common.structures import ArrayFeatures, GroundTruth, LabeledRegions
from rcnn.stages.ops.boxes import as_boxes, box_iou
from rcnn.stages.ops.detection_matching import TRUE_POSITIVE, match_detections
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.svm import (
    SvmTrainer,
    build_classifier,
    calibrate_softmax,
    count_progress_steps,
    group_labels,
    select_negatives,
    select_positives,
)
from rcnn.stages.training import hard_negatives


def fit_classifier(images, *, class_count=3, jobs=1, calibration_indices=None, **overrides):
    settings = SvmSettings(**{"background": False} | overrides)
    groups = group_labels(class_count, settings)
    calls = []
    trainer = SvmTrainer(
        images,
        class_count,
        settings,
        calibration_indices=calibration_indices,
        jobs=jobs,
        on_progress=lambda: calls.append(1),
    )
    result = build_classifier([trainer.train(groups)], class_count)
    assert len(calls) == count_progress_steps(len(images), len(groups))
    return result


def collect_all_examples(images, labels):
    """Return the scaled features and signs of all examples of an SVM for `labels`, and the scale."""
    positives = []
    negatives = []
    for image in images:
        class_mask = np.isin(image.ground_truth.labels, labels)
        positives.append(image.features.values[image.ground_truth_indices[class_mask]])
        negatives.append(
            image.features.values[
                (box_iou(image.boxes, image.ground_truth.boxes[class_mask]) < 0.3).all(axis=1)
            ]
        )
    signs = np.repeat([1, -1], [sum(map(len, positives)), sum(map(len, negatives))])
    scale = compute_feature_scale(images, mean_norm=20)
    return np.concatenate(positives + negatives) * scale, signs, scale


def fit_linear_svc(rows, signs):
    options = {"C": 0.001, "class_weight": {1: 2}, "intercept_scaling": 10, "random_state": 0}
    model = LinearSVC(loss="hinge", max_iter=50_000, **options).fit(rows, signs)
    return model.coef_[0], model.intercept_[0]


def compute_objective(rows, signs, weights, bias):
    losses = np.maximum(1 - signs * (rows @ weights + bias), 0) * np.where(signs > 0, 2, 1)
    return (weights @ weights + (bias / 10) ** 2) / 2 + 0.001 * losses.sum()


@pytest.mark.parametrize(("solver", "refit_after"), [("dual", 100), ("dual", 2000), ("liblinear", 2000)])
def test_train_reaches_the_optimum_over_all_negatives(solver, refit_after):
    images = generate_images(150)
    classifier, log = fit_classifier(images, solver=solver, refit_after=refit_after)
    for label in range(3):
        rows, signs, scale = collect_all_examples(images, [label])
        objective = compute_objective(rows, signs, classifier.weights[label] / scale, classifier.bias[label])
        assert objective == pytest.approx(
            compute_objective(rows, signs, *fit_linear_svc(rows, signs)), rel=0.01
        )
        assert log["refit_objective"][log["refit_class"] == label][-1] == pytest.approx(objective, rel=0.01)
    assert log["refit_negatives"].max() < len(signs) / 4


def test_background_svm_matches_liblinear_and_changes_no_class_score():
    images = generate_images(40)
    baseline, _ = fit_classifier(images)
    classifier, _ = fit_classifier(images, background=True)
    rows, signs, scale = collect_all_examples(images, [0, 1, 2])
    weights, bias = fit_linear_svc(rows, signs)
    features = ArrayFeatures(rows / scale)
    margins = features.compute_scores(classifier.background_weights)[:, 0] + classifier.background_bias
    assert margins == pytest.approx(-(rows @ weights + bias), abs=0.05)

    scores, is_background = classifier.classify(features)
    assert scores == pytest.approx(baseline.compute_scores(features), abs=1e-4)
    assert is_background[signs < 0].any()
    assert not is_background[(signs > 0) & (margins < classifier.background_bound - 1e-3)].any()
    assert margins[signs > 0].max() < classifier.background_bound + 1e-3


def test_train_calibrates_only_on_calibration_indices():
    """Fine-tuning inflates the scores of its training images. That must not raise the midpoint."""
    seen = generate_images(80, feature_count=128, noise=0.2)
    unseen = generate_images(40, seed=1, feature_count=128, noise=1.3)
    classifier, _ = fit_classifier(seen + unseen, calibration_indices=range(80, 120))
    test_images = generate_images(200, seed=2, feature_count=128, noise=1.3)
    detections = [detect_objects(classifier, image) for image in test_images]
    matches = np.concatenate(
        list(map(match_detections, detections, (image.ground_truth for image in test_images)))
    )
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    is_confident = (matches >= 0) & (scores > 0.3)
    assert scores[is_confident].mean() == pytest.approx(matches[is_confident].mean(), abs=0.1)


@pytest.mark.parametrize("solver", ["dual", "liblinear"])
def test_train_is_independent_of_jobs(solver):
    images = generate_images(60)
    expected, expected_log = fit_classifier(images, solver=solver, refit_after=200)
    classifier, log = fit_classifier(images, solver=solver, refit_after=200, jobs=3)
    np.testing.assert_equal(vars(classifier), vars(expected))
    np.testing.assert_equal(log, expected_log)


def test_train_is_independent_of_sharding(monkeypatch):
    monkeypatch.setattr("rcnn.stages.svm.MAX_GROUP_SIZE", 2)
    images = generate_images(20)
    expected, expected_log = fit_classifier(images, background=True)
    settings = SvmSettings()
    shards = [SvmTrainer(images, 3, settings).train([group]) for group in group_labels(3, settings)]
    classifier, log = build_classifier(shards, 3)
    assert len(shards) == 2
    np.testing.assert_equal(vars(classifier), vars(expected))
    np.testing.assert_equal(log, expected_log)


def test_train_bounds_negative_cache_when_no_negative_is_easy(monkeypatch):
    monkeypatch.setattr(hard_negatives, "CAPACITY_BOUNDS", (400, 400))
    monkeypatch.setattr(hard_negatives, "MAX_NEGATIVES_PER_ROUND", 100)
    images = generate_images(100)
    _, log = fit_classifier(images, hard_above=-50, evict_below=-100)
    positives = np.bincount(np.concatenate([image.ground_truth.labels for image in images]))
    assert (log["refit_negatives"] <= 400 + 3 * positives[log["refit_class"]]).all()
    assert log["refit_negatives"].max() > 200


def test_build_classifier_logs_hardest_negatives_per_class():
    images = generate_images(30)
    classifier, log = fit_classifier(images)
    assert set(log["hardest_class"]) == {0, 1, 2}
    columns = (log[f"hardest_{column}"] for column in ("class", "photo", "box", "score"))
    for label, index, box, score in zip(*columns, strict=True):
        image = images[index]
        region = (image.boxes == box).all(axis=1).argmax()
        assert classifier.compute_scores(image.features)[region, label] == pytest.approx(score, abs=0.002)
        assert (box_iou(box[None], image.ground_truth.boxes[image.ground_truth.labels == label]) < 0.3).all()


def test_select_negatives_excludes_only_same_class_objects_and_crowds():
    ground_truth = GroundTruth(
        as_boxes([0, 0, 10, 10]), np.array([0]), np.array([True]), as_boxes([50, 0, 99, 99]), np.array([1])
    )
    boxes = as_boxes([[0, 0, 10, 4], [0, 0, 10, 2], [60, 10, 65, 15], [0, 0, 10, 10]])
    negative = select_negatives(
        LabeledRegions(boxes, ground_truth, None),
        np.array([0, 1, hard_negatives.ANY_OBJECT]),
        iou_threshold=0.3,
    )
    assert negative.tolist() == [[0, 1, 0], [1, 1, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("noise", "min_recall"), [(0.2, 0.8), (1.3, 0.1)])
def test_build_classifier_gives_calibrated_probabilities_on_unseen_images(noise, min_recall):
    classifier, _ = fit_classifier(generate_images(100, feature_count=128, noise=noise))
    unseen = generate_images(200, seed=1, feature_count=128, noise=noise)
    detections = [detect_objects(classifier, image) for image in unseen]
    match_labels = np.concatenate(
        [
            match_detections(image_detections, image.ground_truth)
            for image_detections, image in zip(detections, unseen, strict=True)
        ]
    )
    scores = np.concatenate([image_detections.scores for image_detections in detections])[match_labels >= 0]
    targets = match_labels[match_labels >= 0]
    assert scores.sum() == pytest.approx(targets.sum(), rel=0.2)
    assert scores[scores > 0.3].mean() == pytest.approx(targets[scores > 0.3].mean(), abs=0.1)
    assert (targets[scores > 0.5] == TRUE_POSITIVE).sum() > min_recall * targets.sum()


@pytest.mark.parametrize("background", [False, True])
def test_train_handles_200_classes_with_few_examples(background):
    rng = np.random.default_rng(0)
    labels = [[0, 199], [], [0, 7], [0, 120]]
    images = [generate_image(rng, image_labels, noise=0.1) for image_labels in labels]
    classifier, _ = fit_classifier(images, class_count=200, background=background)
    assert np.flatnonzero(classifier.trained).tolist() == [0, 7, 120, 199]
    assert (classifier.slope > 0).all()
    detections = detect_objects(classifier, images[3])
    assert set(detections.labels) == {0, 7, 120, 199}
    assert box_iou(detections.boxes[detections.labels == 120][:1], images[3].ground_truth.boxes[1:]) > 0.5


@pytest.mark.parametrize("solver", ["dual", "liblinear"])
def test_train_handles_one_image_without_negatives(solver):
    image = generate_image(np.random.default_rng(0), [0], proposals=0)
    classifier, log = fit_classifier([image], class_count=1, solver=solver)
    row = image.features.values[0] * compute_feature_scale([image], mean_norm=20)
    assert classifier.compute_scores(image.features)[0, 0] == pytest.approx(
        0.002 * (row @ row + 100), abs=1e-3
    )
    assert not len(log["hardest_class"])


def test_calibrate_softmax_scores_with_log_odds():
    images = generate_images(12)
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.3, (5, 48))
    bias = rng.normal(size=5)
    calls = []
    classifier, _ = calibrate_softmax(images, (weights, bias), on_progress=lambda: calls.append(1))
    assert len(calls) == count_progress_steps(len(images), 0)
    probabilities = softmax(images[1].features.values @ weights.T + bias, axis=1)[:, 1:]
    assert classifier.compute_scores(images[1].features) == pytest.approx(
        np.log(probabilities / (1 - probabilities)), abs=1e-4
    )
    assert classifier.trained.tolist() == [True, True, True, False]


def test_training_errors_name_their_cause():
    images = generate_images(4)
    with pytest.raises(RcnnError, match="finetune.steps"):
        calibrate_softmax(images, None)
    with pytest.raises(RcnnError, match="no labeled objects"):
        fit_classifier(images[:1])
    with pytest.raises(RcnnError, match="all zero"):
        fit_classifier(
            [replace(image, features=ArrayFeatures(image.features.values * 0)) for image in images]
        )


def test_select_positives_takes_first_overlapping_proposals_per_object():
    objects = [[0, 0, 10, 10], [50, 50, 60, 60]]
    proposals = [
        [0, 0, 10, 30],
        [50, 50, 60, 61],
        [0, 0, 10, 11],
        [50, 50, 60, 62],
        [0, 0, 11, 10],
        [0, 0, 9, 9],
    ]
    image = LabeledRegions(np.float32(proposals + objects), create_truth(objects, [1, 0]), None)
    regions, labels = select_positives(image, iou_threshold=0.6, proposal_limits=np.array([1, 2]))
    assert (regions.tolist(), labels.tolist()) == ([6, 7, 2, 4, 1], [1, 0, 1, 1, 0])


def test_train_with_random_negatives_is_optimal_only_if_all_fit_in_the_cache(monkeypatch):
    def train_objective(images, negatives):
        classifier, log = fit_classifier(images, negatives=negatives)
        rows, signs, scale = collect_all_examples(images, [0])
        assert negatives == "mined" or len(log["refit_class"]) == 2 * 3
        return compute_objective(rows, signs, classifier.weights[0] / scale, classifier.bias[0])

    images = generate_images(100)
    mined = train_objective(images, "mined")
    assert train_objective(images, "random") == pytest.approx(mined, rel=0.01)
    monkeypatch.setattr(hard_negatives, "CAPACITY_BOUNDS", (2000, 2000))
    assert train_objective(images, "random") > 1.05 * mined
