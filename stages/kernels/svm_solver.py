"""A linear SVM solver: dual coordinate descent (Hsieh et al., 2008) with shrinking and a warm start."""

import numpy as np

from rcnn.stages.kernels.jit import kernel
from rcnn.stages.kernels.row_quantization import CODE_NORM
from rcnn.stages.kernels.svm_problem import SvmProblem, SvmSolution

# A very large C converges slowly. The solver then stops here, as liblinear does at its iteration limit.
MAX_EPOCHS = 2000


def solve_dual(problem: SvmProblem, *, initial_alphas: np.ndarray, tolerance: float) -> SvmSolution:
    """Optimize from `(n,)` `initial_alphas` until the duality gap is at most `tolerance` of the objective."""
    alphas = np.minimum(initial_alphas, problem.costs)
    weights = _compute_weights(problem, alphas)
    rng = np.random.default_rng(0)
    epoch = 0
    while True:
        scores = _compute_scores(problem, weights)
        gradients = problem.signs * scores - 1
        losses = problem.costs * np.maximum(-gradients, 0)
        objective = float(np.square(weights, dtype=np.float64).sum() / 2 + losses.sum())
        duality_gap = (alphas * gradients + losses).sum()
        if duality_gap <= tolerance * objective or epoch >= MAX_EPOCHS:
            return SvmSolution(weights, alphas, scores, objective)

        # Few examples are support vectors. Optimize over the candidates, then check all examples again.
        active = np.flatnonzero((alphas > 0) | (losses > 0))
        threshold = np.inf
        while epoch < MAX_EPOCHS:
            epoch += 1
            active, threshold, gap = _run_epoch(problem, rng.permutation(active), threshold, alphas, weights)
            if gap <= max(tolerance * alphas.sum() / 4, duality_gap / 30):
                break


@kernel(fastmath=True)
def _run_epoch(
    problem: SvmProblem, active: np.ndarray, shrink_threshold: float, alphas: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Take one exact coordinate step per active example, updating `alphas` and `weights` in place.

    Return the next active set, the next `shrink_threshold`, and an estimate of the duality gap. An example
    leaves the active set if its alpha stays at a bound and its gradient exceeds `shrink_threshold`.
    """
    active_count = 0
    violation = gap = 0.0
    for row in active:
        slot = problem.slots[row]
        sign = problem.signs[row]
        cost = problem.costs[row]
        alpha = alphas[row]
        gradient = sign * _score_row(problem, slot, weights) - 1
        gap += alpha * gradient + cost * max(-gradient, 0.0)
        squared_norm = (problem.scales[slot] * CODE_NORM) ** 2 + problem.bias_feature**2
        alphas[row] = min(max(alpha - gradient / squared_norm, 0.0), cost)
        if alphas[row] != alpha:
            _add_row(problem, slot, sign * (alphas[row] - alpha), weights)
            violation += abs(gradient)
        elif abs(gradient) > shrink_threshold:
            continue
        active[active_count] = row
        active_count += 1
    return active[:active_count], 3 * violation / max(active_count, 1), gap


@kernel(fastmath=True)
def _compute_scores(problem: SvmProblem, weights: np.ndarray) -> np.ndarray:
    scores = np.empty(len(problem.slots))
    for row, slot in enumerate(problem.slots):
        scores[row] = _score_row(problem, slot, weights)
    return scores


@kernel(fastmath=True)
def _compute_weights(problem: SvmProblem, alphas: np.ndarray) -> np.ndarray:
    weights = np.zeros(problem.codes.shape[1] + 1, np.float32)
    for row, slot in enumerate(problem.slots):
        if alphas[row] > 0:
            _add_row(problem, slot, problem.signs[row] * alphas[row], weights)
    return weights


@kernel(fastmath=True)
def _score_row(problem: SvmProblem, slot: int, weights: np.ndarray) -> float:
    codes = problem.codes[slot]
    total = np.float32(0)
    for column in range(len(codes)):
        total += np.float32(codes[column]) * weights[column]
    return total * problem.scales[slot] + problem.bias_feature * weights[-1]


@kernel(fastmath=True)
def _add_row(problem: SvmProblem, slot: int, coefficient: float, weights: np.ndarray) -> None:
    codes = problem.codes[slot]
    factor = np.float32(coefficient * problem.scales[slot])
    for column in range(len(codes)):
        weights[column] += factor * np.float32(codes[column])
    weights[-1] += coefficient * problem.bias_feature
