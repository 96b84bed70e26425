import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
import torchvision

from rcnn.stages.backbones.modules import create_backbone
from rcnn.stages.backbones.published import fetch_published_weights
from rcnn.stages.backbones.spec import DINOV2, get_backbone_spec
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.settings import BackboneSettings, FeatureSettings, WarpSettings
from rcnn.stages.feature_maps import FeatureMapExtractor
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.boxes import as_boxes

PIXELS = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)


def create_random_weights(name):
    return load_weights(BackboneSettings(name, "random"))


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_backbone_applies_the_normalization_of_the_model(name):
    weights = create_random_weights(f"timm/{name}")
    feature_map = FeatureMapExtractor(weights, BackboneSettings(f"timm/{name}")).extract(
        PIXELS, FeatureSettings(size=128)
    )

    option = {"dynamic_img_size": True} if name == "test_vit" else {"output_stride": 16}
    model = timm.create_model(name, num_classes=0, **option).eval().requires_grad_(False)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    config = model.pretrained_cfg
    assert tuple(config["mean"]) != tuple(IMAGENET_MEAN.tolist())
    image = torch.from_numpy(((PIXELS / 255 - config["mean"]) / config["std"]).astype("f")).permute(2, 0, 1)
    expected = model.forward_features(image[None])[0]
    expected = expected[1:].reshape(6, 8, -1) if name == "test_vit" else expected.permute(1, 2, 0)
    assert feature_map.shape[:2] == (6, 8)
    np.testing.assert_allclose(feature_map, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["alexnet", "vgg16"])
def test_sequential_backbone_has_a_map_stride_of_16(name):
    feature_map = FeatureMapExtractor(create_random_weights(name), BackboneSettings(name)).extract(
        PIXELS, FeatureSettings(size=64)
    )
    assert feature_map.shape == (3, 4, get_backbone_spec(name).map_channel_count)


@pytest.mark.parametrize(
    "fc_prefixes", [("classifier.0", "classifier.3"), ("pre_logits.fc1", "pre_logits.fc2")]
)
def test_vgg16_matches_torchvision_under_the_keys_of_either_publisher(fc_prefixes, tmp_path):
    torch.manual_seed(0)
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"]).requires_grad_(False)
    fc6, fc7 = torch.nn.Linear(2048, 16).requires_grad_(False), torch.nn.Linear(16, 16).requires_grad_(False)
    layers = {"features": features, **dict(zip(fc_prefixes, (fc6, fc7), strict=True))}
    stored = {
        f"{name}.{key}": value.numpy() for name in layers for key, value in layers[name].state_dict().items()
    }
    safetensors.numpy.save_file(stored, tmp_path / "vgg.safetensors")
    weights = load_weights(BackboneSettings("vgg16", str(tmp_path / "vgg.safetensors")))

    crops = ((PIXELS[None, :64, :64] / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
    extractor = FeatureExtractor(weights, BackboneSettings("vgg16"))
    pool5 = extractor.extract_pool5(PIXELS, as_boxes([0, 0, 64, 64]), WarpSettings(size=64, context=0))
    assert pool5.codes.shape == (1, get_backbone_spec("vgg16").compute_pool5_length(64))
    expected = fc7(fc6(features(torch.from_numpy(crops).permute(0, 3, 1, 2)).flatten(1)).relu()).relu()
    np.testing.assert_allclose(extractor.extract_layer(pool5, "fc7").codes, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "first_trainable_key"),
    [
        ("alexnet", "features.6.weight"),
        ("vgg16", "features.10.weight"),
        ("timm/resnet18", "layer2.0.conv1.weight"),
    ],
)
def test_unfreeze_skips_the_frozen_blocks(name, first_trainable_key):
    random_state = torch.get_rng_state()
    backbone = create_backbone(name, None, for_maps=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not backbone.unfreeze(5)
    assert next(iter(backbone.unfreeze(2))) == first_trainable_key
    assert len(backbone.unfreeze(0)) == len(list(backbone.parameters()))


def test_create_backbone_rejects_weights_of_another_architecture():
    with pytest.raises(RcnnError, match="do not fit timm/test_vit"):
        create_backbone("timm/test_vit", create_random_weights("timm/test_resnet"), for_maps=True)


def test_fetch_published_weights_downloads_once(tmp_path, monkeypatch):
    requested_repositories = []

    def download_file(repository, name, revision):
        requested_repositories.append(repository)
        directory = tmp_path / f"models--{repository.replace('/', '--')}"
        (directory / "refs").mkdir(parents=True)
        (directory / "refs" / "main").write_text("abc")
        (directory / "snapshots" / "abc").mkdir(parents=True)
        (directory / "snapshots" / "abc" / name).touch()
        return directory / "snapshots" / "abc" / name

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert fetch_published_weights("timm/resnet18") == fetch_published_weights("timm/resnet18.a1_in1k")
    assert requested_repositories == ["timm/resnet18.a1_in1k"]
    with pytest.raises(RcnnError, match="Did you mean resnet18.a1_in1k"):
        fetch_published_weights("timm/resnet18.a1_in1")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: open(tmp_path / "absent"))  # noqa: SIM115
    with pytest.raises(RcnnError, match="Could not download timm/vgg16.tv_in1k.*backbone.weights=FILE"):
        fetch_published_weights("vgg16")


def test_fetch_published_weights_pins_the_default_backbone(tmp_path, monkeypatch):
    revision = "4610ca143709d58a633b6397a74412c2c3842454"
    repository_directory = tmp_path / f"models--{DINOV2.replace('/', '--')}"

    def download_file(repository, name, revision):
        path = repository_directory / "snapshots" / revision / name
        path.parent.mkdir(parents=True)
        path.touch()
        return path

    download_file(DINOV2, "model.safetensors", "newer")
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs" / "main").write_text("newer")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert fetch_published_weights(DINOV2).parent.name == revision
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert fetch_published_weights(DINOV2).parent.name == revision


def test_fetch_published_weights_converts_another_repository_once(tmp_path, monkeypatch):
    model_name = "cspnext_tiny.rsb_a1_in1k"
    expected = timm.create_model(model_name).state_dict()
    repositories = []

    def load_from_hub(repository, *_, **__):
        repositories.append(repository)
        return dict(expected)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", load_from_hub)
    weights = load_weights(BackboneSettings(f"timm/{model_name}"))
    assert fetch_published_weights("timm/cspnext_tiny").is_relative_to(tmp_path)
    assert repositories == [timm.get_pretrained_cfg(model_name).hf_hub_id] != [f"timm/{model_name}"]
    for key, array in create_backbone(f"timm/{model_name}", weights, for_maps=True).get_weights().items():
        assert np.array_equal(array, expected[key])


def test_fetch_published_weights_names_an_architecture_without_weights():
    with pytest.raises(RcnnError, match="no pretrained weights for timm/resnet200"):
        fetch_published_weights("timm/resnet200")
