"""The input and output of an SVM solver.

A solver minimizes liblinear's objective, |w|²/2 + Σ cost · max(0, 1 - sign · w·x), where x ends in a constant
bias feature. The solution is w = Σ alpha · sign · x, with each alpha between 0 and its example's cost.
"""

from typing import NamedTuple

import numpy as np


class SvmProblem(NamedTuple):
    """`n` training examples. Example `i` has the features `codes[slots[i]] * scales[slots[i]]`."""

    codes: np.ndarray  # int16 (capacity, d)
    scales: np.ndarray  # float32 (capacity,)
    slots: np.ndarray  # (n,)
    signs: np.ndarray  # (n,), 1 for a positive and -1 for a negative
    costs: np.ndarray  # (n,)
    bias_feature: float


class SvmSolution(NamedTuple):
    """A fitted SVM, and the value of its objective."""

    weights: np.ndarray  # float32 (d + 1,), ending in the weight of the bias feature
    alphas: np.ndarray  # (n,) dual coefficients
    scores: np.ndarray  # (n,) w·x
    objective: float
