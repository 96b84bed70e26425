from dataclasses import replace

import numpy as np
import pytest
import torch
from any_gpu import CUDA
from checkpoint_monitor import CheckpointMonitor, assert_results_identical
from random_boxes import create_truth, generate_boxes
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou

from rcnn.stages.backbones.weights import initialize_kaiming, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import (
    BackboneSettings,
    FeatureSettings,
    FinetuneSettings,
    HeadSettings,
    PoolSettings,
    RpnSettings,
)
from rcnn.stages.common.structures import ArrayFeatures
from rcnn.stages.fast_rcnn import FastRcnnHead, RoiEncoder, initialize_head, train_fast_rcnn
from rcnn.stages.ops.box_coder import decode_boxes
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.roi_pooling import PooledFeatures
from rcnn.stages.training.image_batches import TrainableBackbone, TrainingImage

RNG = np.random.default_rng(0)
FEATURE_MAP = RNG.standard_normal((6, 8, 4), np.float32)
BOXES = generate_boxes(RNG, 60, 128, 96, 30)
GROUND_TRUTH = create_truth([[10, 10, 70, 70], [60, 30, 125, 90]], [1, 0])
IMAGE = TrainingImage(128, 96, GROUND_TRUTH, lambda: FEATURE_MAP, BOXES)
POOL = PoolSettings(grid=2, channels=3)
SETTINGS = HeadSettings(width=12, background_iou=0.2)
FEATURES = FeatureSettings(size=64)
FINETUNE = FinetuneSettings(steps=8, optimiser="adamw")
WEIGHTS = initialize_head(POOL, SETTINGS, {}, channel_count=4, class_count=2, seed=0)
WEIGHTS = {key: 3 * array for key, array in WEIGHTS.items()}
TORCHVISION_CODER = BoxCoder((10, 10, 5, 5))


def create_head():
    """Return a head that samples all regions, without dropout."""
    finetune = FinetuneSettings(positives=99, background=99, dropout=0)
    return FastRcnnHead(WEIGHTS, POOL, SETTINGS, finetune).requires_grad_(False)


def train(images, finetune=FINETUNE, **options):
    return train_fast_rcnn(images, finetune, SETTINGS, POOL, FEATURES, class_count=3, **options)


def test_pool_regions_mean_matches_the_kernel():
    pooled = RoiEncoder(WEIGHTS, POOL, SETTINGS).pool_regions(torch.from_numpy(FEATURE_MAP), BOXES, 128, 96)
    np.testing.assert_allclose(
        pooled, PooledFeatures(FEATURE_MAP, BOXES / 16, POOL).read_rows(np.arange(60)), atol=1e-5
    )


def test_pool_regions_max_takes_the_maximum_per_bin():
    encoder = RoiEncoder(WEIGHTS, PoolSettings(grid=2, context=0), HeadSettings(pooling="max"))
    [pooled] = encoder.pool_regions(torch.from_numpy(FEATURE_MAP), as_boxes([32, 16, 128, 80]), 128, 96)
    expected = FEATURE_MAP[1:5, 2:8].reshape(2, 2, 2, 3, 4).max(axis=(1, 3)).transpose(2, 0, 1)
    np.testing.assert_allclose(pooled, expected.ravel(), atol=1e-5)


def test_compute_loss_is_the_multi_task_loss_of_the_paper():
    head = create_head()
    object_boxes = torch.from_numpy(GROUND_TRUTH.boxes)
    boxes = torch.cat([torch.from_numpy(BOXES), object_boxes])
    ious, object_indices = box_iou(boxes, object_boxes).max(dim=1)
    boxes, object_indices, is_positive = (
        tensor[ious >= 0.2] for tensor in (boxes, object_indices, ious >= 0.5)
    )
    assert 2 < is_positive.sum() < len(boxes) < 62
    labels = torch.from_numpy(GROUND_TRUTH.labels)[object_indices]
    fc7 = torch.from_numpy(head.extract_features(FEATURE_MAP, boxes.numpy(), 128, 96))
    classification_losses = -head.softmax(fc7).log_softmax(1)[range(len(boxes)), (labels + 1) * is_positive]
    deltas = head.offsets(fc7).view(-1, 2, 4)[range(len(boxes)), labels]
    errors = (deltas - TORCHVISION_CODER.encode_single(object_boxes[object_indices], boxes)).abs()
    regression_losses = torch.where(errors < 1, errors**2 / 2, errors - 0.5).sum(1) * is_positive
    actual = head.compute_loss([(torch.from_numpy(FEATURE_MAP), IMAGE)], RNG)
    assert actual.item() == pytest.approx((classification_losses + regression_losses).mean().item(), rel=1e-4)


def test_compute_loss_is_zero_without_examples():
    batch = [(torch.from_numpy(FEATURE_MAP), replace(IMAGE, ground_truth=create_truth([])))]
    assert create_head().compute_loss(batch, RNG) == 0


def test_export_predictors_reproduces_the_output_layers():
    head = create_head()
    fc7 = head.extract_features(FEATURE_MAP, BOXES, 128, 96)
    classifier, regressor = head.export_predictors(np.ones(2, bool))
    log_odds = head.softmax(torch.from_numpy(fc7)).double().softmax(1)[:, 1:].logit()
    np.testing.assert_allclose(classifier.compute_scores(ArrayFeatures(fc7)), log_odds, atol=1e-4)
    # Before calibration, the scores are the softmax probabilities.
    assert classifier.calibrate_scores(np.log([9, 1]), np.zeros(2, int)) == pytest.approx([0.9, 0.5])
    expected = TORCHVISION_CODER.decode_single(head.offsets(torch.from_numpy(fc7)), torch.from_numpy(BOXES))
    actual = decode_boxes(BOXES[:, None], regressor.predict_deltas(ArrayFeatures(fc7)))
    np.testing.assert_allclose(actual, expected.view(60, 2, 4), atol=1e-3)


def test_mirror_boxes_follows_the_flipped_pixels():
    boxes = as_boxes([3, 2, 9, 5])
    image = TrainingImage(20, 10, create_truth(boxes, crowds=boxes), None, boxes).mirror_boxes()
    for actual in image.ground_truth.boxes, image.ground_truth.crowd_boxes, image.proposals:
        assert actual.tolist() == [[11, 2, 17, 5]]


@pytest.mark.parametrize("withhold_throughout", [False, True])
def test_train_fast_rcnn_withholds_calibration_images_until_calibrated(withhold_throughout):
    monitor = CheckpointMonitor(save_step=None)
    load_steps = []
    withheld_image = replace(IMAGE, load=lambda: load_steps.append(monitor.reported_steps[-1]) or FEATURE_MAP)
    options = {"calibration_indices": [1], "withhold_throughout": withhold_throughout, "monitor": monitor}
    classifier = train([IMAGE, withheld_image], **options).parts["classifier"]
    assert set(load_steps) == (set() if withhold_throughout else {6, 7})
    assert (classifier["midpoint"] == 0).all() == withhold_throughout
    assert classifier["trained"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("device", "save_step"), [("cpu", 2), ("cpu", 3), ("cpu:0", 4), pytest.param("cuda", 2, marks=CUDA.marks)]
)
def test_train_fast_rcnn_resumes_joint_training_bit_identically(device, save_step):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    weights = load_weights(BackboneSettings(weights="random"))
    arguments = [replace(IMAGE, load=lambda: pixels)] * 2, replace(FINETUNE, steps=5)
    options = {
        "calibration_indices": [1],
        "joint_rpn": RpnSettings(width=8),
        "backbone": TrainableBackbone("alexnet", weights, frozen_block_count=4),
        "device": device,
        "monitor": CheckpointMonitor(save_step),
    }
    expected = train(*arguments, **options)
    assert_results_identical(train(*arguments, **options), expected)
    assert set(expected.parts["backbone"]) == {"features.10.weight", "features.10.bias"}
    assert not np.array_equal(expected.parts["backbone"]["features.10.weight"], weights["features.10.weight"])
    assert expected.parts["rpn"]["anchors"].shape == (9, 2)


def test_train_fast_rcnn_starts_from_pretrained_fc_layers_at_the_base_rate():
    weights = initialize_kaiming("fc6", (12, 48), RNG)
    monitor = CheckpointMonitor(save_step=0)
    finetune = replace(FINETUNE, steps=1, rate=0.05, weight_decay=0)
    heads = train([IMAGE], finetune, pretrained_weights=weights, monitor=monitor).parts["heads"]
    # The first step of Adam has the size of its learning rate, which is 1 / 50 of `rate`.
    assert abs(heads["fc6.weight"] - weights["classifier.1.weight"]).max() == pytest.approx(0.001, rel=0.01)
    assert abs(heads["fc7.weight"] - monitor.checkpoint["heads.fc7.weight"]).max() == pytest.approx(
        0.01, rel=0.01
    )
    with pytest.raises(RcnnError, match="pool.grid"):
        train([IMAGE], pretrained_weights=initialize_kaiming("fc6", (12, 9216), RNG))
