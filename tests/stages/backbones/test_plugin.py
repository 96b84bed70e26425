"""A user's module as a backbone. The expected values are those of the module itself."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from any_gpu import on_any_gpu
from torch import nn

from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.backbones.spec import load_network, normalize_backbone_name
from rcnn.stages.backbones.weights import add_reference_output, load_weights, verify_architecture
from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import PluginError, RcnnError
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.warp import warp_regions

IMAGE = np.random.default_rng(0).standard_normal((32, 48, 3), np.float32)
IMAGES = torch.tensor(IMAGE).permute(2, 0, 1)[None].contiguous()


class CustomNetwork(nn.Module):
    """Has a key of fc6, modifies its input, and needs contiguous tensors."""

    def __init__(self, width=4, stride=8, activation=torch.tanh):
        super().__init__()
        self.classifier = nn.Sequential(nn.Dropout(), nn.Conv2d(3, width, 8, stride), nn.BatchNorm2d(width))
        self.classifier[2].running_mean.normal_()
        self.register_buffer("gain", torch.rand(()), persistent=False)
        self.register_buffer("lower_bound", torch.tensor(-torch.inf), persistent=False)
        self.activation = activation

    def forward(self, images):
        output = self.classifier(images.mul_(self.gain))
        return self.activation(output.view(len(output), -1)).maximum(self.lower_bound).view(output.shape)


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def create_settings(factory, **options):
    return BackboneSettings(name=Component("tiny", "backbone", factory, {}), **options)


def append_function(function):
    return lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), FunctionLayer(function))


def create_hooked_module():
    module = nn.Conv2d(3, 4, 8, 8)
    module.register_forward_hook(lambda *_: None)
    return module


def compute_expected_output(module, images=IMAGES):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(images.clone())


def compute_map(settings, weights, device="cpu"):
    network = load_network("maps", weights, settings, device=device)
    return torch.tensor(network.compute_feature_map(IMAGE, jobs=1)).permute(2, 0, 1)[None]


@on_any_gpu
def test_feature_map_is_the_output_of_the_seeded_module(device):
    settings = create_settings(CustomNetwork, seed=3)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        expected = compute_expected_output(CustomNetwork())
    torch.testing.assert_close(compute_map(settings, load_weights(settings), device), expected)
    assert create_backbone(settings.name, None).stride == 8


@pytest.mark.parametrize("module", [CustomNetwork(), nn.AvgPool2d(8)], ids=["custom", "no parameters"])
def test_pool5_is_the_flattened_output_for_a_crop(module):
    settings = create_settings(lambda: module)
    image = np.random.default_rng(0).integers(256, size=(80, 90, 3), dtype=np.uint8)
    boxes = np.array([[5, 8, 60, 50], [30, 20, 70, 66]], np.float32)
    warp = WarpSettings(size=64, context=4)
    crops = torch.tensor(warp_regions(image, boxes, warp)).permute(0, 3, 1, 2).contiguous()
    pool5 = FeatureExtractor(load_weights(settings), settings).extract_pool5(image, boxes, warp)
    np.testing.assert_allclose(pool5.codes, compute_expected_output(module, crops).flatten(1), atol=1e-3)


def test_weights_depend_on_the_seed_alone_and_leave_the_global_generators_unchanged():
    def create_module():
        module = nn.Sequential(nn.LazyConv2d(4, 8, 8))
        module.register_buffer("noise", torch.tensor([random.random(), np.random.rand()]))  # noqa: NPY002
        return module

    def get_generator_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1:], random.getstate()  # noqa: NPY002

    states = get_generator_states()
    with ThreadPoolExecutor(4) as executor:
        results = list(
            executor.map(lambda seed: load_weights(create_settings(create_module, seed=seed)), [0, 1] * 4)
        )
    np.testing.assert_equal(get_generator_states(), states)
    np.testing.assert_equal(results, results[:2] * 4)
    for key in "plugin.0.weight", "plugin.noise":
        assert (results[0][key] != results[1][key]).all()


def test_global_module_is_not_modified():
    module = CustomNetwork().double()
    original_state = copy.deepcopy(module.state_dict())
    settings = create_settings(lambda: module)
    weights = load_weights(settings)
    verify_architecture(settings, weights, frozen_block_count=0)
    create_backbone(settings.name, weights | {"plugin.classifier.1.bias": np.zeros(4, np.float32)})
    torch.testing.assert_close(module.state_dict(), original_state, rtol=0, atol=0)
    assert module.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize(("frozen_count", "expected"), [(0, "023"), (1, "023"), (2, "23"), (4, "3"), (5, "")])
def test_frozen_blocks_are_a_fraction_of_the_trainable_layers(frozen_count, expected):
    module = nn.Sequential(nn.Conv2d(3, 3, 8, 8), *(nn.Conv2d(3, 3, 1) for _ in range(3)), nn.ReLU())
    module[1].requires_grad_(False)
    parameters = create_backbone(create_settings(lambda: module).name, None).unfreeze(frozen_count)
    assert list(parameters) == [f"plugin.{index}.{name}" for index in expected for name in ("weight", "bias")]


def test_weights_file_is_the_state_dict_of_the_module(tmp_path):
    trained_module = CustomNetwork()
    initial_module = CustomNetwork()
    initial_module.gain = trained_module.gain
    path = tmp_path / "weights.pth"
    torch.save(trained_module.state_dict(), path)
    settings = create_settings(lambda: initial_module, weights=str(path))
    torch.testing.assert_close(
        compute_map(settings, load_weights(settings)), compute_expected_output(trained_module)
    )
    with pytest.raises(RcnnError, match="plugin 'tiny': they have classifier.1.weight in another shape"):
        load_weights(create_settings(lambda: CustomNetwork(width=5), weights=str(path)))
    with pytest.raises(RcnnError, match="random does not apply to the backbone plugin 'tiny'"):
        load_weights(create_settings(CustomNetwork, weights="random"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 5}, "they have classifier.1.weight in another shape"),
        ({"stride": 4}, "its feature map has another shape"),
        ({"activation": torch.relu}, "it computes another feature map"),
    ],
)
def test_stored_weights_reject_another_architecture(changes, message):
    settings = create_settings(CustomNetwork)
    weights = add_reference_output(settings.name, load_weights(settings))
    with pytest.raises(PluginError, match=f"plugin 'tiny' no longer has the architecture.*{message}"):
        create_backbone(create_settings(lambda: CustomNetwork(**changes)).name, weights)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (lambda: 1 / 0, {}, r"raised ZeroDivisionError in .*test_plugin.py, line \d+"),
        (lambda: nn.ReLU, {}, "must return a torch.nn.Module, not type"),
        (lambda: nn.Conv2d(1, 4, 8), {}, "raised RuntimeError"),
        (lambda: nn.ModuleDict({"a/b": nn.ReLU()}), {}, "has the layer 'a/b'"),
        (create_hooked_module, {}, "has forward hooks"),
        (append_function(lambda maps: [maps]), {}, "must return a float tensor from forward, not list"),
        (append_function(torch.Tensor.long), {}, "must return a float tensor from forward, not torch.int64"),
        (append_function(lambda maps: maps.mean((2, 3))), {}, r"must map .* but returned \(1, 4\)"),
        (append_function(lambda maps: maps[:1]), {"crop_size": 64}, r"must map .* returned \(1, 4, 8, 8\)"),
        (append_function(lambda maps: maps.view(-1, 4, 28, 28)), {}, "raised RuntimeError"),
        (append_function(torch.log), {}, "returned a feature map with NaN"),
        (append_function(nn.functional.dropout), {}, "returned different maps for the same images"),
        (append_function(lambda maps: maps.exp().relu_()), {"frozen_block_count": 4}, "raised .* inplace"),
        (lambda: nn.AdaptiveAvgPool2d(1), {}, r"returned a \(3, 1, 1\) map, which is too small"),
    ],
)
def test_invalid_plugin_is_named_in_the_error(factory, options, message):
    settings = create_settings(factory)
    with pytest.raises(PluginError, match=f"The backbone plugin 'tiny' {message}"):
        verify_architecture(settings, load_weights(settings), **options)


@pytest.mark.parametrize("name", ["tiny", "my-tiny"])
def test_unknown_name_suggests_loading_a_plugin(name):
    with pytest.raises(RcnnError, match="If it is a plugin, load it with --plugin"):
        load_weights(BackboneSettings(name=normalize_backbone_name(name)))
