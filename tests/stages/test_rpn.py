from dataclasses import replace

import numpy as np
import pytest
import torch
from random_boxes import create_truth
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_iou

from rcnn.stages.common.settings import FeatureSettings, RpnSettings
from rcnn.stages.rpn import RegionProposalNetwork, initialize_rpn, train_rpn
from rcnn.stages.training.image_batches import TrainingImage

SETTINGS = RpnSettings(width=16, sizes=(20, 40, 60))
# A resize scale of 1 for images that are 112 px wide.
FEATURES = FeatureSettings(size=112)
FEATURE_MAP = np.random.default_rng(1).standard_normal((5, 7, 6), np.float32)


def create_rpn(gain, settings=SETTINGS):
    weights = initialize_rpn([], settings, FEATURES, channel_count=6)
    weights = {key: array if key == "anchors" else gain * array for key, array in weights.items()}
    return RegionProposalNetwork(weights, settings, FEATURES)


def create_image(height, object_boxes):
    return TrainingImage(112, height, create_truth(object_boxes), lambda: FEATURE_MAP)


def test_score_anchors_is_a_3x3_convolution_and_two_1x1_convolutions():
    rpn = create_rpn(gain=30).requires_grad_(False)
    filters = rpn.window.weight.view(16, 3, 3, 6).permute(0, 3, 1, 2)
    hidden = (
        functional.conv2d(torch.from_numpy(FEATURE_MAP).movedim(2, 0), filters, padding=1)
        .relu()
        .movedim(0, 2)
    )
    logits = (hidden @ rpn.scores.weight.T).reshape(-1, 2)
    _, objectness, deltas = rpn.score_anchors(FEATURE_MAP, 112, 80)
    np.testing.assert_allclose(objectness, logits[:, 1] - logits[:, 0], atol=1e-4)
    np.testing.assert_allclose(deltas, (hidden @ rpn.offsets.weight.T).reshape(-1, 4), atol=1e-4)


def test_propose_clips_sorts_and_suppresses():
    boxes, objectness = create_rpn(gain=10).propose(FEATURE_MAP, 224, 160, candidate_count=200, limit=50)
    assert len(boxes) == 50
    assert (np.diff(objectness) <= 0).all()
    assert boxes.min() == 0
    assert boxes.max(axis=0)[2:].tolist() == [224, 160]
    assert box_iou(torch.from_numpy(boxes), torch.from_numpy(boxes)).triu(1).max() <= 0.7


def test_compute_loss_is_the_loss_of_the_paper_over_anchors_inside_the_image():
    rpn = create_rpn(gain=10, settings=replace(SETTINGS, batch=9999))
    image = create_image(80, [[13, 9, 52, 47], [70, 31, 93, 75]])
    anchors, objectness, deltas = map(torch.from_numpy, rpn.score_anchors(FEATURE_MAP, 112, 80))
    is_inside = (anchors >= 0).all(dim=1) & (anchors[:, 2] <= 112) & (anchors[:, 3] <= 80)
    anchors, objectness, deltas = (tensor[is_inside] for tensor in (anchors, objectness, deltas))
    object_boxes = torch.from_numpy(image.ground_truth.boxes)
    matches = Matcher(0.7, 0.3, allow_low_quality_matches=True)(
        box_iou(object_boxes, anchors).round(decimals=5)
    )
    is_positive = matches >= 0
    errors = (deltas - BoxCoder((1, 1, 1, 1)).encode_single(object_boxes[matches.clamp(0)], anchors)).abs()
    losses = functional.softplus(torch.where(is_positive, -objectness, objectness))
    losses += is_positive * torch.where(errors < 1 / 9, 4.5 * errors**2, errors - 1 / 18).sum(1)
    actual = rpn.compute_loss([(torch.from_numpy(FEATURE_MAP), image)], np.random.default_rng(0))
    assert actual.item() == pytest.approx(
        losses[matches != Matcher.BETWEEN_THRESHOLDS].mean().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("height", "object_boxes", "expected"),
    [(80, [], np.log(2)), (6, [[10, 1, 50, 5]], 0)],
    ids=["empty", "thin"],
)
def test_compute_loss_accepts_images_without_objects_or_anchors(height, object_boxes, expected):
    rpn = create_rpn(gain=0)
    batch = [(torch.from_numpy(FEATURE_MAP), create_image(height, object_boxes))]
    loss = rpn.compute_loss(batch, np.random.default_rng(0))
    assert loss.item() == pytest.approx(expected)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(rpn.parameters())))


def test_train_rpn_ranks_the_object_first_and_continues_from_initial_weights():
    images = [create_image(80, [[13, 9, 52, 47]])]
    settings = RpnSettings(width=16, steps=80, rate=0.002)
    result = train_rpn(images, settings, FEATURES)
    assert result.parts["backbone"] == {}
    rpn = RegionProposalNetwork(result.parts["rpn"], settings, FEATURES)
    boxes, _ = rpn.propose(FEATURE_MAP, 112, 80, candidate_count=99, limit=1)
    np.testing.assert_allclose(boxes, images[0].ground_truth.boxes, atol=2)
    continued = train_rpn(images, replace(settings, steps=1), FEATURES, initial_weights=result.parts["rpn"])
    assert continued.losses[0] < 0.1 * result.losses[0]
