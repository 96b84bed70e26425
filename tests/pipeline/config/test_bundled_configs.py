"""The papers' settings files, against the implementations in torch and torchvision."""

import pytest
import torch
import torchvision
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from rcnn.config.loader import load_settings
from rcnn.reporting.published import PUBLISHED_RESULTS
from rcnn.stages.backbones.spec import get_backbone_spec
from rcnn.stages.fast_rcnn import RoiEncoder
from rcnn.stages.feature_maps import compute_resize_scale
from rcnn.stages.training.trainer import compute_rate_schedule

for_each_head_config = pytest.mark.parametrize(
    "config", ["fast-alexnet", "fast-vgg16", "faster-alexnet", "faster-vgg16"]
)


@pytest.mark.parametrize("config", PUBLISHED_RESULTS)
def test_config_trains_the_backbone_and_sets_no_unused_key(config):
    preset, settings = load_settings(config=config)
    assert preset.name == ("classic" if config == "paper" else config.partition("-")[0])
    assert preset.list_unused_changes(settings) == []
    [finetune_step] = preset.build_graph(settings).get_stages()["finetune"]
    assert "images" in finetune_step.external_inputs


def test_paper_config_follows_step_lr_over_the_published_iterations():
    """Girshick et al. (2014) train all layers for 70,000 iterations from 0.001, with drops every 20,000."""
    finetune = load_settings(config="paper")[1].finetune
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.001)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20, gamma=0.1)
    expected = []
    for _ in range(70):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    actual = [
        finetune.rate * compute_rate_schedule(step, finetune) for step in range(0, finetune.steps, 1000)
    ]
    assert actual == pytest.approx(expected)
    assert finetune.frozen == 0


@for_each_head_config
def test_config_pools_regions_as_torchvision_classifier_takes_them(config):
    settings = load_settings(config=config)[1]
    with torch.device("meta"):
        reference = torchvision.models.get_model(config.partition("-")[2])
    fc6 = next(layer for layer in reference.classifier if isinstance(layer, torch.nn.Linear))
    assert (settings.heads.pretrained, settings.heads.width) == (True, fc6.out_features)

    # For a region of twice the grid's size, RoI pooling is the network's own adaptive max pooling.
    channel_count = get_backbone_spec(settings.backbone.name).map_channel_count
    assert settings.pool.channels >= channel_count
    side = 2 * reference.avgpool.output_size[0]
    feature_map = torch.rand(side, side, channel_count)
    layers = {
        f"{name}.{key}": torch.zeros(1, 1).numpy() for name in ("fc6", "fc7") for key in ("weight", "bias")
    }
    encoder = RoiEncoder(layers, settings.pool, settings.heads)
    actual = encoder.pool_regions(feature_map, torch.tensor([[0.0, 0, side, side]]).numpy(), side, side)
    assert actual.shape == (1, fc6.in_features)
    assert torch.equal(actual[0], torch.max_pool2d(feature_map.permute(2, 0, 1), 2).flatten())


@for_each_head_config
@pytest.mark.parametrize(("width", "height"), [(500, 375), (333, 500), (500, 140)])
def test_config_resizes_images_as_torchvision_does_for_the_papers(config, width, height):
    transform = GeneralizedRCNNTransform(600, 1000, image_mean=[0], image_std=[1]).eval()
    expected, _ = transform.resize(torch.zeros(1, height, width))
    scale = compute_resize_scale(width, height, load_settings(config=config)[1].features)
    assert (scale * height, scale * width) == pytest.approx(expected.shape[1:], abs=1)


@for_each_head_config
def test_config_samples_background_from_the_published_iou_interval(config):
    """Fast R-CNN uses [0.1, 0.5), and the released Faster R-CNN code [0, 0.5)."""
    settings = load_settings(config=config)[1]
    expected = (0.1, 0.5) if config.startswith("fast-") else (0, 0.5)
    assert (settings.heads.background_iou, settings.finetune.positive_iou) == expected
