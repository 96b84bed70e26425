import subprocess
import sys

import numpy as np
import pytest
import timm

from rcnn.stages.backbones.layers import get_layer_keys, select_convolution_weights, select_fc_weights
from rcnn.stages.backbones.spec import (
    DINOV2,
    get_backbone_spec,
    list_implementation_modules,
    list_missing_layers,
    normalize_backbone_name,
)
from rcnn.stages.backbones.validation import validate_convolution_weights, validate_fc_weights
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" AlexNet", "alexnet"),
        ("timm/vgg16.tv_in1k", "vgg16"),
        ("resnet18", "timm/resnet18"),
        ("hf-hub:timm/ResNet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_normalize_backbone_name_accepts_common_spellings(name, expected):
    assert normalize_backbone_name(name) == expected


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "model.safetensors", "../resnet18"])
def test_normalize_backbone_name_rejects_paths(name):
    with pytest.raises(RcnnError, match="backbone.weights"):
        normalize_backbone_name(name)


@pytest.mark.parametrize(
    ("usage", "name", "engine", "expected"),
    [
        ("maps", DINOV2, "fast", ["dinov2", "torch_maps"]),
        ("maps", DINOV2, "plain", ["torch_maps"]),
        ("crops", "vgg16", "fast", ["torch_crops"]),
        ("fc", "vgg16", "fast", ["torch_crops", "winograd_alexnet"]),
    ],
)
def test_list_implementation_modules_covers_cpu_and_gpu(usage, name, engine, expected):
    assert [module.split(".")[-1] for module in list_implementation_modules(usage, name, engine)] == expected


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        (["backbones.spec", "training.step_counts"], ("numpy", "torch")),
        (["feature_maps", "backbones.dinov2", "backbones.validation"], ("torch", "rcnn.stages.warp")),
    ],
)
def test_light_modules_import_no_heavy_ones(modules, forbidden):
    imports = "".join(f"import rcnn.stages.{module}\n" for module in modules)
    script = f"{imports}import sys\nprint([name for name in sys.modules if name.startswith({forbidden})])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_weight_selection_separates_convolutions_from_fc_layers():
    weights = {key: None for layer in ("conv1", "fc6", "softmax") for key in get_layer_keys(layer)}
    assert list(select_convolution_weights(weights)) == ["features.0.weight", "features.0.bias"]
    assert list(select_fc_weights(weights, "fc6")) == ["classifier.1.weight", "classifier.1.bias"]
    assert list_missing_layers("alexnet", weights) == ["conv2", "conv3", "conv4", "conv5", "fc7"]
    assert list_missing_layers("vgg16", weights) == ["fc7"]
    with pytest.raises(RcnnError, match="lack fc7"):
        select_fc_weights(weights, "fc7")


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_large_patch14_reg4_dinov2"])
def test_validate_convolution_weights_expects_the_shapes_of_timm(name):
    model = timm.create_model(name, device="meta")
    weights = {key: np.broadcast_to(np.float32(0), value.shape) for key, value in model.state_dict().items()}
    validate_convolution_weights(f"timm/{name}", weights)
    assert get_backbone_spec(f"timm/{name}").map_channel_count == model.num_features
    for key in list(weights)[::-7]:
        with pytest.raises(ValueError, match=f"^{key} has the shape"):
            validate_convolution_weights(f"timm/{name}", {key: weights[key][..., 1:]}, allow_missing=True)


def test_validation_names_missing_and_mistyped_arrays():
    weights = load_weights(BackboneSettings(weights="random"))
    validate_convolution_weights("alexnet", weights)
    assert validate_fc_weights(weights, "pool5", 256) == 256
    with pytest.raises(ValueError, match="classifier.1.weight is missing"):
        validate_fc_weights(weights, "fc6", 256)
    with pytest.raises(ValueError, match="features.0.bias has the dtype float64"):
        validate_convolution_weights("alexnet", weights | {"features.0.bias": np.zeros(64)})
