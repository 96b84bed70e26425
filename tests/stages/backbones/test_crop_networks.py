import cv2
import numpy as np
import pytest
import torch
import torchvision
from any_gpu import on_any_gpu
from shared_data import ALEXNET_CONV, DATA, needs_shared

from rcnn.stages.backbones.layers import compute_alexnet_pool5_length
from rcnn.stages.backbones.spec import load_network
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.boxes import as_boxes
from rcnn.stages.ops.quantization import quantize
from rcnn.stages.warp import warp_regions

on_both_engines = pytest.mark.parametrize("engine", ["fast", "plain"])
IMAGE = np.random.default_rng(0).integers(0, 256, (80, 100, 3), np.uint8)
BOXES = as_boxes(np.sort(np.random.default_rng(1).uniform(0, 80, (15, 2, 2)), axis=1))


def create_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def run_torchvision(weights, crops, layer_count=None):
    with torch.device("meta"):
        model = torchvision.models.alexnet()
    tensors = {key: torch.tensor(array) for key, array in weights.items()}
    model.load_state_dict(tensors, strict=False, assign=True)
    with torch.no_grad():
        return model.features[:layer_count](torch.tensor(crops).permute(0, 3, 1, 2))


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4 * float(expected.max()))


def assert_pool5_matches_torchvision(extractor, weights, image, boxes, warp):
    pool5 = extractor.extract_pool5(image, boxes, warp).codes
    assert pool5.shape == (len(boxes), compute_alexnet_pool5_length(warp.size))
    assert_close(pool5, run_torchvision(weights, warp_regions(image, boxes, warp)).flatten(1).numpy())


@pytest.fixture(scope="module")
def weights():
    weights = load_weights(BackboneSettings(weights="random"))
    return weights | {key: create_noise(len(weights[key])) / 4 for key in weights if key.endswith("bias")}


@pytest.fixture(scope="module", params=["fast", "plain"])
def extractor(request, weights):
    return FeatureExtractor(weights, BackboneSettings(engine=request.param))


@pytest.mark.parametrize(("count", "size"), [(2, 227), (15, 63), (1, 64), (3, 101), (1, 130), (1, 254)])
def test_compute_pool5_matches_torchvision_at_any_size(extractor, weights, count, size):
    assert_pool5_matches_torchvision(extractor, weights, IMAGE, BOXES[:count], WarpSettings(size=size))


@needs_shared
@on_both_engines
def test_compute_pool5_matches_torchvision_with_trained_weights(engine):
    settings = BackboneSettings(weights=str(ALEXNET_CONV), engine=engine)
    weights = load_weights(settings)
    image = cv2.imread(str(DATA / "matlab-proposals" / "000004.jpg"))[..., ::-1]
    boxes = as_boxes([[0, 0, 500, 406], [12, 310, 84, 362], [360, 320, 500, 390]])
    assert_pool5_matches_torchvision(
        FeatureExtractor(weights, settings), weights, image, boxes, WarpSettings()
    )


def test_winograd_activations_are_independent_of_the_batch(weights):
    network = load_network("crops", weights, BackboneSettings(), device="cpu")
    crops = create_noise(14, 63, 63, 3)
    expected = network.compute_activations(crops, block_count=5)[[13, 4, 7]]
    assert np.array_equal(network.compute_activations(crops[[13, 4, 7]], block_count=5), expected)


@on_any_gpu
def test_compute_activations_matches_torchvision_on_a_gpu(weights, device):
    crops = create_noise(2, 227, 227, 3)
    network = load_network("crops", weights, BackboneSettings(), device=device)
    expected = run_torchvision(weights, crops, layer_count=6).movedim(1, 3).numpy()
    assert_close(network.compute_activations(crops, block_count=2), expected)


@on_both_engines
@pytest.mark.parametrize("name", ["alexnet", "vgg16"])
def test_compute_fc_features_needs_no_convolutions(engine, name):
    fc6 = create_noise(48, 256)
    fc7 = create_noise(32, 48)
    bias = create_noise(48)
    rows = create_noise(5, 256)
    fc6.flags.writeable = False
    weights = {
        "classifier.1.weight": fc6,
        "classifier.1.bias": bias,
        "classifier.4.weight": fc7,
        "classifier.4.bias": bias[:32],
    }
    extractor = FeatureExtractor(weights, BackboneSettings(name, engine=engine))

    def extract_layer(pool5, layer):
        return extractor.extract_layer(quantize(pool5, "float32"), layer).codes

    expected = np.maximum(rows.astype(float) @ fc6.T + bias, 0)
    assert_close(extract_layer(rows, "fc6"), expected)
    assert_close(extract_layer(rows, "fc7"), np.maximum(expected @ fc7.T + bias[:32], 0))
    assert extract_layer(rows[:0], "fc7").shape == (0, 32)
    with pytest.raises(RcnnError, match="warp.size"):
        extract_layer(create_noise(1, 9216), "fc6")
    with pytest.raises(RcnnError, match="lack conv1, conv2, conv3, conv4, conv5"):
        extractor.extract_pool5(IMAGE, BOXES, WarpSettings())


def test_compute_fc_features_names_missing_layers(extractor):
    with pytest.raises(RcnnError, match="lack fc6, fc7.*finetune.steps"):
        extractor.extract_layer(quantize(create_noise(1, 9216), "float32"), "fc7")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_load_network_rejects_an_unavailable_gpu(weights):
    with pytest.raises(RcnnError, match="no cuda device"):
        load_network("crops", weights, BackboneSettings(), device="cuda")
