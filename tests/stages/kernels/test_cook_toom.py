import numpy as np
import pytest

from rcnn.stages.kernels.cook_toom import compute_winograd_matrices


@pytest.mark.parametrize(("kernel_size", "points"), [(3, (0, 1, -1)), (5, (0.25, -0.25, 1, -1, 2.5, -2.5))])
def test_compute_winograd_matrices_correlates_a_signal(kernel_size, points):
    input_matrix, filter_matrix, output_matrix = compute_winograd_matrices(kernel_size, points)
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(len(input_matrix))
    kernel = rng.standard_normal(kernel_size)
    actual = output_matrix @ (filter_matrix @ kernel * (input_matrix @ signal))
    np.testing.assert_allclose(actual, np.correlate(signal, kernel))
