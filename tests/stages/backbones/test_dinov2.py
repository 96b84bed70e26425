import numpy as np
import pytest
import timm
import torch

from rcnn.stages.backbones.dinov2 import Dinov2
from rcnn.stages.kernels import int16_matmul
from rcnn.stages.kernels.int16_matmul import Int16Linear


@pytest.fixture(params=[True, False], ids=["int16", "float32"])
def both_precisions(request, monkeypatch):
    monkeypatch.setattr(int16_matmul, "USE_INT16", request.param)


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(1, 1, 1), (7, 33, 17), (200, 64, 50), (0, 4, 4)])
def test_int16_linear_matches_float64(both_precisions, count, inputs, outputs):
    rng = np.random.default_rng(count)
    rows = rng.standard_normal((count, inputs), "f") * 10 ** rng.uniform(-6, 6, (count, 1)).astype("f")
    weight = rng.standard_normal((outputs, inputs), "f")
    errors = Int16Linear(weight)(rows) - rows.astype(np.float64) @ weight.T
    assert (
        abs(errors) <= 1e-4 * np.outer(*(np.linalg.norm(matrix, axis=1) for matrix in (rows, weight)))
    ).all()


def test_int16_linear_does_not_overflow(both_precisions):
    rows = np.vstack([np.ones(4096), -np.eye(4096)[0], np.zeros(4096)]).astype(np.float32)
    np.testing.assert_allclose(
        Int16Linear(rows, np.ones(3, "f"))(rows), rows @ rows.T + 1, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.parametrize("size", [(28, 574), (154, 210)])
def test_compute_feature_map_matches_timm_for_any_number_of_jobs(both_precisions, name, size):
    torch.manual_seed(0)
    model = timm.create_model(name, depth=2, embed_dim=128, num_heads=2, dynamic_img_size=True).eval()
    for value in model.requires_grad_(False).parameters():
        value.normal_(std=0.15 if value.ndim == 2 else 0.7)
    image = np.random.default_rng(0).standard_normal((*size, 3), np.float32) / 10
    expected = model.forward_features(torch.from_numpy(image).permute(2, 0, 1)[None])[
        0, model.num_prefix_tokens :
    ]
    network = Dinov2({key: value.numpy() for key, value in model.state_dict().items()})
    feature_map = network.compute_feature_map(image, jobs=1)
    assert feature_map.shape == (size[0] // 14, size[1] // 14, 128)
    np.testing.assert_allclose(feature_map.reshape(-1, 128), expected, atol=0.01)
    assert np.array_equal(network.compute_feature_map(image, jobs=3), feature_map)
