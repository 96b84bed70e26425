"""The matrices of Winograd's minimal filtering, by the Cook-Toom construction.

F(m, r) gives m outputs of an r-tap filter g over m + r - 1 inputs d with one multiplication per input:

    y = At ((G g) * (Bt d))

G and A evaluate polynomials at m + r - 2 points and at infinity, and B interpolates the product back.
Applied along both axes, a tile of m x m outputs costs (m + r - 1)² multiplications instead of m² r²
(Lavin and Gray, "Fast algorithms for convolutional neural networks", 2016).
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval


def compute_winograd_matrices(
    kernel_size: int, points: Sequence[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float64 `Bt`, `G` and `At`. The interpolation `points` determine the rounding error."""
    size = len(points) + 1
    input_matrix = np.zeros((size, size))
    scales = np.ones(size)
    for row, point in enumerate(points):
        lagrange = polyfromroots([other for other in points if other != point])
        input_matrix[row, :-1] = lagrange
        scales[row] = polyval(point, lagrange)
    input_matrix[-1] = polyfromroots(points)
    filter_matrix = _create_evaluation_matrix(points, kernel_size) / scales[:, None]
    return input_matrix, filter_matrix, _create_evaluation_matrix(points, size - kernel_size + 1).T


def _create_evaluation_matrix(points: Sequence[float], term_count: int) -> np.ndarray:
    """Return the Vandermonde matrix of `points` and infinity, whose value is the leading coefficient."""
    return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])
