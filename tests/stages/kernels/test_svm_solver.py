import numpy as np
import pytest
from sklearn.svm import LinearSVC

from rcnn.stages.common.components import SVM_SOLVERS
from rcnn.stages.kernels.row_quantization import quantize_rows
from rcnn.stages.kernels.svm_problem import SvmProblem


@pytest.mark.parametrize("solver", list(SVM_SOLVERS))
@pytest.mark.parametrize("c", [0.001, 0.03])
@pytest.mark.parametrize(("count", "feature_count"), [(400, 21), (150, 500)])
def test_solvers_match_linear_svc_from_any_start(solver, c, count, feature_count):
    rng = np.random.default_rng(count)
    signs = np.where(rng.random(count) < 0.2, 1.0, -1.0)
    signal = 0.3 * np.outer(signs, np.arange(feature_count) % 2)
    features = 2 * np.maximum(rng.normal(-0.3, 1, signal.shape) + signal, 0)
    features[0] = 0
    costs = c * np.where(signs > 0, 2, 1)
    problem = SvmProblem(*quantize_rows(features.astype(np.float32)), np.arange(count), signs, costs, 10.0)
    reference = LinearSVC(
        loss="hinge", C=c, class_weight={1: 2}, intercept_scaling=10, tol=1e-6, max_iter=10**6
    )
    expected = reference.fit(features, signs).decision_function(features)
    for alphas in (np.zeros(count), rng.random(count) * 3 * c):
        solution = SVM_SOLVERS.load(solver)(problem, initial_alphas=alphas, tolerance=1e-5)
        assert solution.scores == pytest.approx(expected, abs=0.01)
        scores = features @ solution.weights[:-1] + 10 * solution.weights[-1]
        assert scores == pytest.approx(solution.scores, abs=0.002)


def test_quantize_rows_errs_by_at_most_half_a_step():
    values = np.random.default_rng(0).standard_normal((5, 37), np.float32)
    values[0] = 0
    values[1, 1:] = 0
    codes, scales = quantize_rows(values)
    assert scales == pytest.approx(np.linalg.norm(values, axis=1) / 32000, rel=1e-5)
    assert (abs(codes * scales[:, None] - values) <= 0.51 * scales[:, None]).all()
