"""Warping, convolution and quantization on a GPU, against the CPU kernels."""

import numpy as np
import pytest
import torch
from any_gpu import CUDA, limit_batch_size, on_any_gpu
from PIL import Image
from shared_data import ALEXNET_CONV, DATA, needs_shared

from rcnn.stages.backbones.modules import Backbone
from rcnn.stages.backbones.weights import initialize_kaiming, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings, FeatureSettings, WarpSettings
from rcnn.stages.feature_maps import FeatureMapExtractor
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.boxes import as_boxes

SMALL_WARP = WarpSettings(size=63, context=4)
RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (80, 100, 3), np.uint8)
BOXES = as_boxes(np.sort(RNG.uniform(0, 80, (11, 2, 2)), axis=1))
WEIGHTS = load_weights(BackboneSettings(weights="random"))
WEIGHTS |= initialize_kaiming("fc6", (48, 256), RNG) | initialize_kaiming("fc7", (4096, 48), RNG)


def create_extractor(device, engine="fast", storage="uint8", weights=WEIGHTS):
    return FeatureExtractor(weights, BackboneSettings(engine=engine), storage=storage, device=device)


def extract_values(extractor, image=IMAGE, boxes=BOXES, warp=SMALL_WARP):
    return extractor.extract_pool5(image, boxes, warp).read_rows(slice(None))


def compute_min_cosine(actual, expected):
    norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    return (np.vecdot(actual, expected) / norms).min()


@on_any_gpu
@pytest.mark.parametrize(("engine", "tolerance"), [("plain", 1e-4), ("fast", 5e-3)])
@pytest.mark.parametrize("storage", ["uint8", "float32"])
def test_feature_extractor_matches_the_cpu(device, engine, tolerance, storage):
    cpu_extractor = create_extractor("cpu", storage=storage)
    extractor = create_extractor(device, engine, storage)
    pool5 = cpu_extractor.extract_pool5(IMAGE, BOXES, SMALL_WARP)
    pairs = (
        (extractor.extract_pool5(IMAGE, BOXES, SMALL_WARP), pool5),
        (extractor.extract_layer(pool5, "fc7"), cpu_extractor.extract_layer(pool5, "fc7")),
    )
    for actual, expected in pairs:
        assert (actual.codes.dtype, actual.scale.dtype) == (expected.codes.dtype, np.float32)
        max_error = 1 if storage == "uint8" else tolerance * expected.codes.max()
        assert np.abs(actual.codes.astype(float) - expected.codes).max() <= max_error
        np.testing.assert_allclose(actual.scale, expected.scale, rtol=tolerance)
    assert extractor.extract_pool5(IMAGE, BOXES[:0], SMALL_WARP).codes.shape == (0, 256)


@needs_shared
@on_any_gpu
def test_extract_pool5_is_accurate_in_float16_with_trained_weights(device):
    weights = load_weights(BackboneSettings(weights=str(ALEXNET_CONV)))
    image = np.array(Image.open(DATA / "matlab-proposals" / "000004.jpg"))
    boxes = as_boxes([[0, 0, 500, 406], [12, 310, 84, 362]])
    actual, expected = (
        extract_values(
            create_extractor(name, storage="float32", weights=weights), image, boxes, WarpSettings()
        )
        for name in (device, "cpu")
    )
    assert compute_min_cosine(actual, expected) > 0.99999
    assert not np.array_equal(actual, expected)


@on_any_gpu
def test_extract_pool5_falls_back_to_float32_on_overflow(device):
    weights = WEIGHTS | {"features.6.weight": WEIGHTS["features.6.weight"] * 1e5}
    actual, expected = (extract_values(create_extractor(name, weights=weights)) for name in (device, "cpu"))
    assert expected.max() > 65504
    assert compute_min_cosine(actual, expected) > 0.9999


@on_any_gpu
def test_feature_map_extractor_matches_the_cpu(device):
    actual, expected = (
        FeatureMapExtractor(WEIGHTS, BackboneSettings(), device=name).extract(IMAGE, FeatureSettings(size=64))
        for name in (device, "cpu")
    )
    assert actual.dtype == np.float32
    assert compute_min_cosine(actual, expected) > 0.999999


@on_any_gpu
def test_extract_pool5_halves_the_batch_when_out_of_memory(device, monkeypatch):
    expected = extract_values(create_extractor(device, "plain", "float32"))
    monkeypatch.setattr(Backbone, "compute_pool5", limit_batch_size(Backbone.compute_pool5, 3))
    np.testing.assert_allclose(
        extract_values(create_extractor(device, "plain", "float32")), expected, atol=1e-4
    )
    monkeypatch.setattr(Backbone, "compute_pool5", limit_batch_size(Backbone.compute_pool5, 0))
    with pytest.raises(RcnnError, match="even with the smallest batch"):
        extract_values(create_extractor(device))


@pytest.mark.parametrize("device", [CUDA])
def test_extract_pool5_survives_a_real_memory_limit(device):
    boxes = np.tile(BOXES, (50, 1))
    expected = extract_values(create_extractor(device), IMAGE, boxes, WarpSettings())
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(300e6 / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = extract_values(create_extractor(device), IMAGE, boxes, WarpSettings())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert compute_min_cosine(actual, expected) > 0.999
