"""Comparing the features of two implementations."""

import numpy as np

# Features count as the same if the cosine similarity of every row reaches this.
MIN_COSINE = 0.9999


def compute_cosines(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the float64 `(n,)` cosine similarities of the corresponding rows of two `(n, d)` arrays."""
    actual = actual.astype(np.float64)
    expected = expected.astype(np.float64)
    return np.vecdot(actual, expected) / (np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1))
