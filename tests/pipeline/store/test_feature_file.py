import h5py
import numpy as np
import pytest

from rcnn.stages.ops.quantization import MAX_CODE, quantize, quantize_batches
from rcnn.store.feature_file import StoredFeatures, encode_feature_file

FEATURE_COUNT = 9216


@pytest.mark.parametrize("storage", ["uint8", "float32"])
@pytest.mark.parametrize("row_count", [0, 1, 4, 131])
def test_stored_features_match_plain_h5py(tmp_path, storage, row_count):
    random = np.random.default_rng(row_count)
    values = random.normal(size=(row_count, FEATURE_COUNT)) * random.random((row_count, 1))
    values = np.maximum(values, 0).astype(np.float32)
    path = tmp_path / "features.h5"
    quantized = quantize_batches(np.array_split(values, 3), FEATURE_COUNT, storage)
    path.write_bytes(encode_feature_file("pool5", np.zeros((row_count, 4), np.float32), quantized))
    with h5py.File(path) as file:
        expected = file["pool5"][()] * file["scale"][()][:, None]
    tolerance = 0 if storage == "float32" else values.max(axis=1, keepdims=True) / MAX_CODE * 0.5001
    assert expected.shape == values.shape
    assert (np.abs(expected - values) <= tolerance).all()

    indices = random.permutation(row_count)[:9].repeat(2)
    weights = random.normal(size=(3, FEATURE_COUNT)).astype(np.float32)
    stored = StoredFeatures(str(path), "pool5")
    np.testing.assert_array_equal(stored.read_rows(indices), expected[indices])
    expected_scores = expected.astype(np.float64) @ weights.T
    np.testing.assert_allclose(stored.compute_scores(weights), expected_scores, atol=1e-3)
    # After `compute_scores`, the rows come from memory.
    np.testing.assert_array_equal(stored.read_rows(indices), expected[indices])


def test_quantize_keeps_zero_rows():
    assert not quantize(np.zeros((2, 8), np.float32), "uint8").read_rows(slice(None)).any()


def test_quantized_artifacts_are_close_to_float32_ones(project):
    def read_features_by_boxes(artifacts):
        features = {}
        for artifact in artifacts:
            with h5py.File(project.cache_directory / artifact) as file:
                features[file["boxes"][()].tobytes()] = file["pool5"][()] * file["scale"][()][:, None]
        return features

    quantized_artifacts = project.list_artifacts("pool5")
    exact_metrics = project.run_json("evaluate", "--set", "features.storage=float32", "backbone.engine=plain")
    exact = read_features_by_boxes(project.list_artifacts("pool5") - quantized_artifacts)
    for boxes, features in read_features_by_boxes(quantized_artifacts).items():
        assert (np.abs(features - exact[boxes]) <= exact[boxes].max(axis=1, keepdims=True) / 124).all()
    assert project.run_json("evaluate")["map_voc07"] == pytest.approx(exact_metrics["map_voc07"], abs=0.02)
