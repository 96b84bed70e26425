import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from any_gpu import CUDA, limit_batch_size, on_any_gpu
from checkpoint_monitor import CheckpointMonitor, assert_results_identical
from random_boxes import create_truth
from torch.nn import functional

from rcnn.stages.backbones.layers import get_layer_arrays, get_layer_keys, list_layers
from rcnn.stages.backbones.weights import initialize_kaiming, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings, FinetuneSettings, WarpSettings
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.finetune import CropSource, Pool5Source, RegionClassifier, finetune_network
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.matcher import label_regions
from rcnn.stages.training.crop_batches import CropBatches, ExampleSampler, get_region_indices
from rcnn.stages.warp import warp_regions

SMALL_WARP = WarpSettings(size=63, context=4)
SETTINGS = FinetuneSettings(steps=2, positives=6, background=12)
CONVOLUTION_WEIGHTS = load_weights(BackboneSettings(weights="random"))
EXTRACTOR = FeatureExtractor(CONVOLUTION_WEIGHTS, BackboneSettings())


def add_narrow_head(weights, pool5_length=256):
    """An fc6 and fc7 of 64 units make a step cheap."""
    rng = np.random.default_rng(0)
    head = initialize_kaiming("fc6", (64, pool5_length), rng) | initialize_kaiming("fc7", (64, 64), rng)
    return weights | head | {key: np.full(64, 0.1, np.float32) for key in head if key.endswith("bias")}


def create_image(seed):
    """Return a red or green square on noise, with proposals on it and beside it."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(90, 160, (64, 128, 3), np.uint8)
    pixels[10:50, 10:50] = 255 * np.eye(3)[seed % 2]
    square = np.array([10, 10, 50, 50])
    background = [75, 10, 115, 50] + rng.uniform(-8, 8, (5, 4))
    boxes = as_boxes([*background, *(square + rng.uniform(-4, 4, (2, 4))), square])
    return CropSource(boxes, create_truth(square, [seed % 2]), lambda: pixels)


def get_labels(image):
    return label_regions(image.boxes, image.ground_truth, positive_iou=0.5)


def store_pool5(image):
    pixels = image.load_image()
    features = EXTRACTOR.extract_pool5(pixels, image.boxes, SMALL_WARP)
    mirrored = EXTRACTOR.extract_pool5(pixels, image.boxes[get_labels(image) > 0], SMALL_WARP, mirrored=True)
    return Pool5Source(image.boxes, image.ground_truth, features, mirrored)


WEIGHTS = add_narrow_head(CONVOLUTION_WEIGHTS)
IMAGES = [create_image(seed) for seed in range(6)]


def get_sources(frozen):
    return [store_pool5(image) for image in IMAGES] if frozen == 5 else IMAGES


def finetune(weights=WEIGHTS, engine="fast", jobs=1, device="cpu", monitor=None, **overrides):
    settings = replace(SETTINGS, **overrides)
    arguments = get_sources(settings.frozen), weights, settings, BackboneSettings(engine=engine), SMALL_WARP
    return finetune_network(*arguments, class_count=2, device=device, jobs=jobs, monitor=monitor)


@pytest.mark.parametrize("frozen", [0, 5])
def test_crop_batches_hold_the_sampled_regions(frozen):
    settings = replace(SETTINGS, steps=35)
    batches = CropBatches(get_sources(frozen), settings, SMALL_WARP, transform=np.negative, jobs=2)
    examples = ExampleSampler(map(get_labels, IMAGES), settings).sample_batch(33)
    for example, actual, label in zip(examples, *batches[33], strict=True):
        image = IMAGES[example["image"]]
        arguments = (
            image.load_image(),
            image.boxes[get_region_indices(example[None], get_labels(image))],
            SMALL_WARP,
        )
        if frozen == 5:
            expected = EXTRACTOR.extract_pool5(
                *arguments, mirrored=example["mirrored"] and example["positive"]
            ).codes
        else:
            expected = warp_regions(*arguments, mirrored=example["mirrored"])
        assert np.array_equal(-actual, expected[0])
        assert label == (example["image"] % 2 + 1) * example["positive"]


def test_crop_batches_with_prefetch_are_equal_and_decode_once():
    decoded_indices = []

    class LazyImages(list):
        def __getitem__(self, index):
            image = IMAGES[index]
            return replace(image, load_image=lambda: decoded_indices.append(index) or image.load_image())

    settings = replace(SETTINGS, steps=70)
    actual = CropBatches(LazyImages(IMAGES), settings, SMALL_WARP, withheld_indices=[2], prefetch=True)
    expected = CropBatches(IMAGES[:2] + IMAGES[3:], settings, SMALL_WARP)
    for step in range(70):
        assert all(map(np.array_equal, actual[step], expected[step]))
    assert sorted(decoded_indices) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_finetune_network_is_sgd_with_the_rates_of_the_paper(engine):
    monitor = CheckpointMonitor(save_step=0)
    result = finetune(engine=engine, monitor=monitor, steps=3, frozen=5, dropout=0.0, weight_decay=0.1)
    tensors = {
        key: torch.tensor(monitor.checkpoint[key], requires_grad=True) for key in result.parts["weights"]
    }
    assert tensors["softmax.weight"].std().item() == pytest.approx(0.01, rel=0.2)
    groups = [
        {
            "params": tensor,
            "lr": 0.001 * (10 if "softmax" in key else 1) * (2 if "bias" in key else 1),
            "weight_decay": 0 if "bias" in key else 0.1,
        }
        for key, tensor in tensors.items()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    batches = CropBatches(get_sources(5), replace(SETTINGS, steps=3), SMALL_WARP)
    for step in range(3):
        features, labels = map(torch.tensor, batches[step])
        for layer in "fc6", "fc7", "softmax":
            logits = functional.linear(features, *get_layer_arrays(tensors, layer))
            features = logits.relu()
        loss = functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert result.losses[step] == pytest.approx(loss.item(), rel=1e-5)
    for key, array in result.parts["weights"].items():
        np.testing.assert_allclose(array, tensors[key].detach().numpy(), atol=2e-7)


@on_any_gpu
def test_finetune_network_accumulates_gradients_when_out_of_memory(device, monkeypatch):
    expected = finetune(device=device, dropout=0)
    monkeypatch.setattr(RegionClassifier, "forward", limit_batch_size(RegionClassifier.forward, 5))
    actual = finetune(device=device, dropout=0)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-4)
    for key, array in expected.parts["weights"].items():
        np.testing.assert_allclose(actual.parts["weights"][key], array, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cpu:0", CUDA])
@pytest.mark.parametrize("frozen", [0, 2])
def test_finetune_network_agrees_between_engines(frozen, device):
    fast = finetune(frozen=frozen)
    plain = finetune(frozen=frozen, engine="plain", device=device)
    assert fast.losses == pytest.approx(plain.losses, rel=1e-3)
    actual, expected = fast.parts["weights"], plain.parts["weights"]
    assert list_layers(actual) == list_layers(WEIGHTS)[frozen:]
    for key in actual.keys() & WEIGHTS.keys():
        assert np.linalg.norm(actual[key] - expected[key]) < 0.03 * np.linalg.norm(
            expected[key] - WEIGHTS[key]
        )


@pytest.mark.parametrize(
    ("engine", "frozen", "optimizer"), [("fast", 2, "sgd"), ("fast", 5, "sgd"), ("plain", 2, "adamw")]
)
def test_finetune_network_resumes_bit_identically_on_more_jobs(engine, frozen, optimizer):
    options = {"engine": engine, "frozen": frozen, "optimiser": optimizer, "steps": 3}
    monitor = CheckpointMonitor(save_step=1)
    expected = finetune(monitor=monitor, **options)
    assert_results_identical(finetune(monitor=monitor, jobs=3, **options), expected)
    np.testing.assert_equal(WEIGHTS, add_narrow_head(load_weights(BackboneSettings(weights="random"))))


def test_finetune_network_trains_a_new_head_to_classify_unseen_images():
    weights = finetune(CONVOLUTION_WEIGHTS, frozen=5, steps=30, rate=0.002).parts["weights"]
    assert list_layers(weights) == ["fc6", "fc7"]
    assert weights["softmax.weight"].shape == (3, 4096)
    extractor = FeatureExtractor(weights, BackboneSettings())
    for image in map(store_pool5, map(create_image, (10, 11))):
        logits = extractor.extract_layer(image.features, "fc7").compute_scores(weights["softmax.weight"])
        assert np.array_equal((logits + weights["softmax.bias"]).argmax(axis=1), get_labels(image))


def test_finetune_network_trains_the_unfrozen_blocks_of_a_timm_backbone():
    backbone = BackboneSettings("timm/test_resnet", "random")
    weights = load_weights(backbone)
    pool5 = FeatureExtractor(weights, backbone).extract_pool5(
        IMAGES[0].load_image(), as_boxes([]), SMALL_WARP
    )
    arguments = IMAGES, add_narrow_head(weights, pool5.codes.shape[1]), SETTINGS, backbone, SMALL_WARP
    trained = finetune_network(*arguments, class_count=2).parts["weights"]
    assert "conv1.weight" not in trained
    assert not np.array_equal(trained["layer4.0.bn2.weight"], weights["layer4.0.bn2.weight"])


def test_finetune_network_trains_a_missing_convolution_unless_it_is_frozen():
    weights = {key: array for key, array in WEIGHTS.items() if key not in get_layer_keys("conv4")}
    assert list_layers(finetune(weights, frozen=3, steps=1).parts["weights"]) == [
        "conv4",
        "conv5",
        "fc6",
        "fc7",
    ]
    with pytest.raises(RcnnError, match="lack conv4.*finetune.frozen"):
        finetune(weights, frozen=4)


def test_finetune_network_frees_its_parameters_without_garbage_collection(monkeypatch):
    finetune(steps=1)  # The imports of a first optimizer keep their callers' frames in cycles.
    references = []
    unfreeze = RegionClassifier.unfreeze

    def record_parameters(model, frozen_block_count):
        references.extend(map(weakref.ref, model.parameters()))
        return unfreeze(model, frozen_block_count)

    monkeypatch.setattr(RegionClassifier, "unfreeze", record_parameters)
    gc.disable()
    try:
        finetune(steps=1)
        assert {reference() is None for reference in references} == {True}
    finally:
        gc.enable()


def test_finetune_network_rejects_an_fc6_for_another_crop_size():
    with pytest.raises(RcnnError, match="warp.size"):
        finetune(add_narrow_head(CONVOLUTION_WEIGHTS, 9216))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frozen", [4, 5])
def test_finetune_network_reports_divergence(frozen):
    with pytest.raises(RcnnError, match="diverged.*finetune.rate"):
        finetune(frozen=frozen, rate=1e12, steps=10)
