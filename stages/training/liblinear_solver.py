"""The reference SVM solver: scikit-learn's `LinearSVC` with the hinge loss."""

import threading

import numpy as np
from sklearn.svm import LinearSVC

from rcnn.stages.kernels.svm_problem import SvmProblem, SvmSolution

MAX_EPOCHS = 10_000
# An example whose margin is below this is counted as a support vector.
SUPPORT_MARGIN = 1.001

# liblinear has one random generator per process, so concurrent fits would not be reproducible.
_fit_lock = threading.Lock()


def solve_liblinear(problem: SvmProblem, *, initial_alphas: np.ndarray, tolerance: float) -> SvmSolution:
    """Solve `problem` with `tolerance` as liblinear's stopping criterion.

    `LinearSVC` has no warm start, so `initial_alphas` is unused. It does not expose its dual coefficients
    either: the result's `alphas` are the cost for a support vector, and 0 otherwise.
    """
    model = LinearSVC(loss="hinge", fit_intercept=False, tol=tolerance, max_iter=MAX_EPOCHS, random_state=0)
    with _fit_lock:
        # LinearSVC requires both classes. The last row is a negative of zeros, whose loss is constant.
        features = np.zeros((len(problem.slots) + 1, problem.codes.shape[1] + 1))
        np.multiply(problem.codes[problem.slots], problem.scales[problem.slots, None], out=features[:-1, :-1])
        features[:-1, -1] = problem.bias_feature
        model.fit(features, np.append(problem.signs, -1), sample_weight=np.append(problem.costs, 1))
    weights = model.coef_[0]
    scores = features[:-1] @ weights
    margins = problem.signs * scores
    objective = float(weights @ weights / 2 + problem.costs @ np.maximum(1 - margins, 0))
    alphas = problem.costs * (margins < SUPPORT_MARGIN)
    return SvmSolution(weights.astype(np.float32), alphas, scores, objective)
