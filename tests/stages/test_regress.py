import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import RegressSettings
from rcnn.stages.common.structures import ArrayFeatures, GroundTruth, LabeledRegions
from rcnn.stages.ops.box_coder import decode_boxes, encode_boxes
from rcnn.stages.ops.boxes import as_boxes, box_iou
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.regress import concatenate_regressors, count_progress_steps, train_regressor
from rcnn.stages.training import ridge


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(ridge, "BLOCK_ROWS", 64)
    monkeypatch.setattr(ridge, "STRIP_ROWS", 32)


def generate_image(seed, feature_count):
    rng = np.random.default_rng(seed)
    objects = as_boxes([[10, 10, 110, 90], [30, 10, 130, 90]])[: seed % 3]
    boxes = as_boxes(np.vstack([rng.normal([20, 10, 120, 90], 10, (30, 4)), objects]))
    ground_truth = GroundTruth(
        objects, np.array([2, 0])[: len(objects)], np.ones(len(objects), bool), None, None
    )
    features = np.maximum(
        rng.normal(0, 1, (len(boxes), feature_count))
        + np.resize(boxes.T, (feature_count, len(boxes))).T / 50,
        0,
    )
    return LabeledRegions(boxes, ground_truth, ArrayFeatures(features.astype(np.float32)))


def fit_regressor(images, *, labels=(0, 1, 2), jobs=1, **overrides):
    calls = []
    regressor = train_regressor(
        images, labels, RegressSettings(**overrides), jobs=jobs, on_progress=lambda: calls.append(1)
    )
    assert len(calls) == count_progress_steps(len(images))
    return regressor


@pytest.mark.parametrize("feature_count", [64, 75, 900], ids=["streamed", "streamed-ragged", "in-memory"])
def test_train_regressor_matches_ridge_on_whitened_targets(feature_count):
    images = [generate_image(seed, feature_count) for seed in range(30)]
    regressor = fit_regressor(images)
    scale = compute_feature_scale(images, mean_norm=20)
    deltas = regressor.predict_deltas(images[0].features)
    for label in (0, 2):
        rows = []
        targets = []
        for image in images:
            for box, row in zip(image.boxes, image.features.values, strict=True):
                overlaps = box_iou(box[None], image.ground_truth.boxes)[0]
                if overlaps.max(initial=0) > 0.6 and image.ground_truth.labels[overlaps.argmax()] == label:
                    rows.append(row.astype(float) * scale)
                    targets.append(encode_boxes(box, image.ground_truth.boxes[overlaps.argmax()]))
        assert (len(rows) < feature_count) == (feature_count == 900)
        mean = np.mean(targets, axis=0)
        values, vectors = np.linalg.eigh(np.cov(np.transpose(targets)))
        whiten = vectors / np.sqrt(values + 0.001) @ vectors.T
        model = Ridge(alpha=1000).fit(rows, (targets - mean) @ whiten)
        unwhiten = np.linalg.inv(whiten)
        assert regressor.weights[label] == pytest.approx(unwhiten.T @ model.coef_ * scale, abs=1e-6)
        expected = model.predict(images[0].features.values * scale) @ unwhiten + mean
        assert deltas[:, label] == pytest.approx(expected, abs=1e-5)
    assert not deltas[:, 1].any()
    assert np.array_equal(fit_regressor(images, jobs=3).weights, regressor.weights)
    sharded = concatenate_regressors(
        [fit_regressor(images, labels=[0]), fit_regressor(images, labels=[1, 2])]
    )
    np.testing.assert_equal(vars(sharded), vars(regressor))


def test_compute_feature_scale_gives_the_mean_norm():
    images = [generate_image(seed, 50) for seed in range(30)]
    norms = np.concatenate([np.linalg.norm(image.features.values, axis=1) for image in images])
    assert norms.mean() * compute_feature_scale(images, mean_norm=20) == pytest.approx(20, rel=0.02)


def test_train_regressor_memory_is_bounded():
    peaks = []
    for count in (60, 60, 240):
        images = [generate_image(seed, 400) for seed in range(count)]
        tracemalloc.start()
        fit_regressor(images)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.4 * peaks[1]


def test_train_regressor_predicts_zero_for_no_examples_and_one_example():
    empty = generate_image(0, 20)
    image = generate_image(1, 20)
    assert not fit_regressor([empty]).predict_deltas(empty.features).any()
    assert not fit_regressor([image], min_iou=0.999).predict_deltas(empty.features).any()


def test_train_regressor_rejects_vanishing_penalty():
    images = [generate_image(1, 900)] * 6
    with pytest.raises(RcnnError, match="regress.ridge"):
        fit_regressor(images, ridge=1e-12)


def test_encode_boxes_matches_closed_form_and_decode_boxes_inverts_it():
    proposal = as_boxes([10, 20, 30, 60])
    target = as_boxes([15, 10, 55, 30])
    deltas = encode_boxes(proposal, target)
    assert deltas[0] == pytest.approx([0.75, -0.5, np.log(2), np.log(0.5)])
    assert decode_boxes(proposal, deltas) == pytest.approx(target, abs=1e-4)
    assert np.isfinite(decode_boxes(proposal, np.full((1, 4), 1e4, np.float32))).all()
