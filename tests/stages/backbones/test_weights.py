import hashlib
import io
import socket
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file
from shared_data import ALEXNET_CONV, needs_shared
from torchvision.models import AlexNet_Weights

from rcnn.stages.backbones.layers import list_layers
from rcnn.stages.backbones.legacy_checkpoint import read_legacy_checkpoint
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings

CONV1 = {
    "features.0.weight": np.full((64, 3, 11, 11), 0.5, np.float32),
    "features.0.bias": np.arange(64, dtype=np.float32),
}
ALL_CONVOLUTIONS = ["conv1", "conv2", "conv3", "conv4", "conv5"]


def load_source(source, seed=0):
    return load_weights(BackboneSettings(weights=str(source), seed=seed))


def serialize_pth(arrays, dtype=torch.float32):
    file = io.BytesIO()
    torch.save({key: torch.tensor(array, dtype=dtype) for key, array in arrays.items()}, file)
    return file.getvalue()


def assert_is_conv1(weights):
    assert weights.keys() == CONV1.keys()
    assert all(weights[key].dtype == np.float32 and np.array_equal(weights[key], CONV1[key]) for key in CONV1)


def test_load_weights_random_is_seeded_kaiming():
    weights = load_source("random")
    assert list_layers(weights) == ALL_CONVOLUTIONS
    assert weights["features.6.weight"].std() == pytest.approx((2 / (192 * 9)) ** 0.5, rel=0.01)
    assert np.array_equal(weights["features.3.weight"], load_source("random")["features.3.weight"])
    assert not np.array_equal(
        weights["features.3.weight"], load_source("random", seed=1)["features.3.weight"]
    )


@needs_shared
def test_load_weights_accepts_missing_layers():
    assert list_layers(load_source(ALEXNET_CONV)) == ALL_CONVOLUTIONS


def test_load_weights_returns_float32_without_the_imagenet_classifier(tmp_path):
    stored = {**CONV1, "classifier.6.bias": np.zeros(1000)}
    save_file({key: array.astype(np.float16) for key, array in stored.items()}, tmp_path / "a.SafeTensors")
    (tmp_path / "a.pth").write_bytes(serialize_pth(stored, torch.bfloat16))
    assert_is_conv1(load_source(tmp_path / "a.SafeTensors"))
    assert_is_conv1(load_source(tmp_path / "a.pth"))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({**CONV1, "module.conv.weight": np.zeros(1)}, "module.conv.weight"),
        ({**CONV1, "features.0.weight": np.zeros((96, 3, 11, 11))}, r"expected \(64, 3, 11, 11\)"),
        ({**CONV1, "features.0.bias": np.zeros(63)}, "features.0.bias"),
        ({**CONV1, "features.0.bias": np.zeros(64, np.int8)}, "int8"),
        ({**CONV1, "features.0.bias": np.full(64, np.nan)}, "not finite"),
        ({"features.0.bias": np.zeros(64)}, "features.0.weight is missing"),
        ({}, "none of AlexNet's layers"),
    ],
)
def test_load_weights_names_invalid_arrays(tmp_path, stored, message):
    save_file(stored, tmp_path / "a.safetensors")
    with pytest.raises(RcnnError, match=message):
        load_source(tmp_path / "a.safetensors")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth", "a.txt"])
def test_load_weights_names_damaged_and_missing_files(tmp_path, name):
    with pytest.raises(RcnnError, match="no file"):
        load_source(tmp_path / name)
    for content in (b"", b"<html>", serialize_pth(CONV1)[:5000]):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RcnnError, match=name):
            load_source(tmp_path / name)


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_load_weights_executes_no_pickled_code(tmp_path, is_zip_format):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save(
        {"features.0.bias": Payload()}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip_format
    )
    with pytest.raises(RcnnError, match="other than named float tensors"):
        load_source(tmp_path / "a.pth")
    assert not (tmp_path / "touched").exists()


@pytest.fixture
def served_path(tmp_path, monkeypatch):
    """The path that a loopback server serves as torchvision's weights file."""
    file = tmp_path / f"alexnet-owt-{hashlib.sha256(serialize_pth(CONV1)).hexdigest()[:8]}.pth"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setattr(AlexNet_Weights.IMAGENET1K_V1.value, "url", url)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert AlexNet_Weights.IMAGENET1K_V1.url == url
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield file
        server.shutdown()


def test_load_weights_downloads_once_and_always_verifies_the_checksum(served_path, tmp_path):
    served_path.write_bytes(serialize_pth(CONV1))
    assert_is_conv1(load_source("pretrained"))
    served_path.unlink()
    assert_is_conv1(load_source("pretrained"))
    (tmp_path / "torch" / "hub" / "checkpoints" / served_path.name).write_bytes(b"truncated")
    with pytest.raises(RcnnError, match="checksum is wrong. Delete it"):
        load_source("pretrained")


@pytest.mark.parametrize("content", [None, b"something else"])
def test_load_weights_reports_a_failed_download_and_keeps_no_file(served_path, tmp_path, content):
    if content:
        served_path.write_bytes(content)
    with pytest.raises(RcnnError, match="Could not download.*save it as.*backbone.weights"):
        load_source("pretrained")
    assert not list((tmp_path / "torch" / "hub" / "checkpoints").iterdir())


def test_load_weights_times_out_on_a_stalled_download(served_path, monkeypatch):
    monkeypatch.setattr("rcnn.stages.common.process_state.DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as stalled_server:
        url = f"http://127.0.0.1:{stalled_server.getsockname()[1]}/{served_path.name}"
        monkeypatch.setattr(AlexNet_Weights.IMAGENET1K_V1.value, "url", url)
        with pytest.raises(RcnnError, match="Could not download.*timed out"):
            load_source("pretrained")
    assert socket.getdefaulttimeout() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_load_weights_accepts_every_float_dtype(tmp_path, dtype):
    tensors = {key: torch.tensor(array, dtype=dtype) for key, array in CONV1.items()}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    torch.save(tensors, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert_is_conv1(load_source(tmp_path / "a.safetensors"))
    assert_is_conv1(load_source(tmp_path / "a.pth"))


def test_read_legacy_checkpoint_preserves_views_scalars_and_parameters():
    matrix = torch.arange(24.0).reshape(4, 6)
    tensors = torch.nn.BatchNorm2d(3).state_dict()
    tensors.update(transposed=matrix.T, view=matrix[1:, 2::2], parameter=torch.nn.Parameter(matrix))
    file = io.BytesIO()
    torch.save(tensors, file, _use_new_zipfile_serialization=False)
    arrays = read_legacy_checkpoint(io.BytesIO(file.getvalue()))
    assert arrays.keys() == tensors.keys()
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(arrays[key], tensor.detach().numpy(), strict=True)
    with pytest.raises(ValueError, match="smaller than requested"):
        read_legacy_checkpoint(io.BytesIO(file.getvalue()[:-1]))


def test_load_weights_explains_how_to_convert_a_tar_checkpoint(tmp_path):
    with tarfile.open(tmp_path / "a.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    with pytest.raises(RcnnError, match="tar format.*torch.save"):
        load_source(tmp_path / "a.pth")
