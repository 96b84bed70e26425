import numpy as np
import pytest

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.ops.pca import fit_pca


def test_fit_pca_matches_half_whitened_svd():
    rng = np.random.default_rng(0)
    feature_maps = (rng.standard_normal((8, 7, 9, 6)) @ rng.standard_normal((6, 6)) + 2).astype(np.float32)
    vectors = feature_maps.reshape(-1, 6).astype(float)
    left, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    expected = left * singular_values / (singular_values**2 / len(vectors)) ** 0.25
    projected = fit_pca(iter(feature_maps), component_count=3).project(np.concatenate(feature_maps))
    np.testing.assert_allclose(abs(projected.reshape(-1, 3)), abs(expected[:, :3]), atol=1e-4)


def test_fit_pca_keeps_all_channels_of_rank_deficient_maps():
    feature_map = np.random.default_rng(0).standard_normal((1, 2, 6), np.float32)
    directions = fit_pca([feature_map], component_count=100).directions
    assert directions.shape == (6, 6)
    # The variance floor limits the gain to (1e-4) ** -0.25 times that of the first component.
    norms = np.linalg.norm(directions, axis=0)
    assert norms[1:] == pytest.approx(10 * norms[0], rel=1e-4)


def test_fit_pca_rejects_constant_features():
    with pytest.raises(RcnnError, match="constant"):
        fit_pca([np.zeros((2, 2, 3), np.float32)], component_count=2)
