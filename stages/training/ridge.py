"""scikit-learn's `Ridge` in bounded memory: features stay on disk, and large problems are streamed.

For centered features X and targets Y, the weights are X'(XX' + alpha I)⁻¹Y, which equals
(X'X + alpha I)⁻¹X'Y. Whichever Gram matrix is smaller is computed here, and `KernelRidge` solves its system.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn.kernel_ridge import KernelRidge

from rcnn.stages.common.structures import RegionFeatures
from rcnn.stages.common.threads import thread_map

# The fits that run concurrently use about this much memory at most.
MEMORY_BUDGET_BYTES = 3 * 2**30
# The number of examples that are streamed at a time.
BLOCK_ROWS = 2048
# The Gram matrix is updated in strips of this many rows, one per thread. Unlike a threaded BLAS, that gives
# identical bits for any thread count.
STRIP_ROWS = 384


class ImageExamples(NamedTuple):
    """One image's examples: `(n,)` indices into `features`, and `(n, k)` targets."""

    features: RegionFeatures
    regions: np.ndarray
    targets: np.ndarray


def compute_concurrency(examples: Sequence[ImageExamples], feature_count: int) -> int:
    """Return how many fits of this size stay within `MEMORY_BUDGET_BYTES` together, and at least 1."""
    # A fit holds the float32 features, and up to three copies of their Gram matrix.
    size = min(sum(len(image.regions) for image in examples), feature_count)
    return max(MEMORY_BUDGET_BYTES // (4 * size * (feature_count + 3 * size)), 1)


def fit_ridge(
    examples: Sequence[ImageExamples], *, alpha: float, jobs: int, on_read: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(k, d)` `coef_` and `(k,)` `intercept_` of `Ridge(alpha)`. Call `on_read` per image."""
    targets = np.concatenate([image.targets for image in examples])
    target_mean = targets.mean(axis=0, dtype=np.float64)
    targets = (targets - target_mean).astype(np.float32)

    def read_image(image: ImageExamples) -> np.ndarray:
        on_read()
        return image.features.read_rows(image.regions)

    feature_count = examples[0].features.read_rows(np.arange(0)).shape[1]
    rows = chain.from_iterable(thread_map(read_image, examples, jobs))

    def read_block(row_count: int) -> np.ndarray:
        return np.fromiter(rows, (np.float32, feature_count), row_count)

    if len(targets) > feature_count:
        gram, moments, feature_mean = _accumulate_products(read_block, targets, jobs)
        weights = _solve_system(gram, moments, alpha)
    else:
        features = read_block(len(targets))
        feature_mean = features.mean(axis=0)
        features -= feature_mean
        gram = np.zeros((len(targets), len(targets)), np.float32)
        _add_upper_gram(gram, features.T, jobs)
        weights = _solve_system(gram, targets, alpha) @ features
    return weights, target_mean - weights @ feature_mean


def _accumulate_products(
    read_block: Callable[[int], np.ndarray], targets: np.ndarray, jobs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the upper triangle of X'X, X'Y and the mean of X, in O(d²) memory. `targets` are centered."""
    moments = mean_error = np.zeros(())
    for start in range(0, len(targets), BLOCK_ROWS):
        block_targets = targets[start : start + BLOCK_ROWS]
        block = read_block(len(block_targets))
        if not start:
            # The mean is known only at the end. Subtracting an estimate keeps the float32 sums accurate.
            estimated_mean = block.mean(axis=0)
            gram = np.zeros((block.shape[1],) * 2, np.float32)
        block -= estimated_mean
        _add_upper_gram(gram, block, jobs)
        moments = moments + block_targets.T @ block
        mean_error = mean_error + block.sum(axis=0) / len(targets)
    # Complete the centering.
    for index, error in enumerate(mean_error):
        gram[index, index:] -= len(targets) * error * mean_error[index:]
    return gram, moments.T.astype(np.float32), estimated_mean + mean_error


def _solve_system(gram: np.ndarray, right_side: np.ndarray, alpha: float) -> np.ndarray:
    """Return the transpose of (gram + alpha I)⁻¹ right_side. Only the upper triangle of `gram` is read."""
    for start in range(STRIP_ROWS, len(gram), STRIP_ROWS):
        gram[start:, start - STRIP_ROWS : start] = gram[start - STRIP_ROWS : start, start:].T
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        return KernelRidge(alpha=alpha, kernel="precomputed").fit(gram, right_side).dual_coef_.T


def _add_upper_gram(gram: np.ndarray, rows: np.ndarray, jobs: int) -> None:
    """Add `rows.T @ rows` to the upper triangle of `gram`."""

    def add_strip(start: int) -> None:
        strip = slice(start, start + STRIP_ROWS)
        # numpy recognizes the diagonal block's product as symmetric, and halves its cost.
        for columns in (strip, slice(strip.stop, None)):
            gram[strip, columns] += rows[:, strip].T @ rows[:, columns]

    list(thread_map(add_strip, range(0, len(gram), STRIP_ROWS), jobs))
