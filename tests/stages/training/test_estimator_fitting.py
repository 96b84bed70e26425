"""Fitting, linearizing, storing and validating the estimators of plugins."""

import io
import json
import sys
import threading
from zipfile import ZipFile

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import HuberRegressor, LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import PluginError
from rcnn.stages.common.structures import ArrayFeatures
from rcnn.stages.ops.estimator_archive import MissingPluginError, dump_estimator, load_estimator
from rcnn.stages.training import estimator_regression, estimator_validation
from rcnn.stages.training.estimator_fitting import extract_linear_model, fit_estimator
from rcnn.stages.training.estimator_validation import validate_estimator_plugin
from rcnn.stages.training.ridge import ImageExamples

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROWS, UNSEEN_ROWS = np.random.default_rng(0).normal(size=(2, 120, 20)).astype(np.float32)
LABELS = (ROWS[:, 0] + ROWS[:, 1] > 0).astype(int)
DELTAS = (ROWS[:, :4] + np.sin(5 * ROWS[:, 4:8])) / 10
NOT_LOADED = Component("mine", "classifier", None, {})


class Centroid(ClassifierMixin, BaseEstimator):
    """Not linear, although it has a `coef_`."""

    def __init__(self, defect=None):
        self.defect = defect

    def fit(self, rows, targets):
        if self.defect == "raises":
            raise KeyError("oops")
        self.coef_ = rows[targets == 1].mean(axis=0)
        self.lock_ = threading.Lock() if self.defect == "unstorable" else None
        return self

    def decision_function(self, rows):
        scores = -np.linalg.norm(rows - self.coef_, axis=1)
        return scores[:, None] if self.defect == "shape" else scores


class LabelsOnly(ClassifierMixin, BaseEstimator):
    def fit(self, rows, targets):
        return self


def create_plugin(estimator, kind=None):
    kind = kind or ("classifier" if is_classifier(estimator) else "regressor")
    return Component("mine", kind, lambda: estimator, {})


def fit_plugin(estimator):
    targets = LABELS if is_classifier(estimator) else DELTAS
    return fit_estimator(create_plugin(estimator), ROWS, targets, scale=0.5)


def predict_directly(estimator):
    """Return scikit-learn's own predictions for `UNSEEN_ROWS`, with one regressor per coordinate."""
    if is_classifier(estimator):
        return clone(estimator).fit(ROWS / 2, LABELS).decision_function(UNSEEN_ROWS / 2)
    columns = [clone(estimator).fit(ROWS / 2, 10 * column).predict(UNSEEN_ROWS / 2) for column in DELTAS.T]
    return np.transpose(columns) / 10


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        SGDClassifier(random_state=3),
        LinearSVC(),
        RidgeClassifier(),
        make_pipeline(StandardScaler(copy=False), PCA(8), LogisticRegression()),
        Ridge(),
        HuberRegressor(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_linear_estimator_is_reduced_to_weights_for_unscaled_features(estimator):
    weights, bias = extract_linear_model(fit_plugin(estimator), ROWS)
    assert UNSEEN_ROWS @ weights.T + bias == pytest.approx(predict_directly(estimator), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(),
        RandomForestClassifier(3),
        HistGradientBoostingClassifier(max_iter=3),
        GradientBoostingClassifier(n_estimators=3),
        KNeighborsClassifier(),
        MLPClassifier((8,), max_iter=5),
        GaussianNB(),
        CalibratedClassifierCV(LinearSVC(), cv=2),
        make_pipeline(MinMaxScaler(clip=True), SelectKBest(k=4), LogisticRegression()),
        Centroid(),
        SVR(),
        KNeighborsRegressor(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_nonlinear_estimator_has_a_reproducible_archive_with_the_same_predictions(estimator):
    fitted = fit_plugin(estimator)
    assert extract_linear_model(fitted, ROWS) is None
    archive = dump_estimator(fitted)
    assert archive.tobytes() == dump_estimator(fit_plugin(estimator)).tobytes()
    outputs = load_estimator(archive, fitted.plugin)(UNSEEN_ROWS)
    assert np.array_equal(outputs, fitted(UNSEEN_ROWS))
    if isinstance(estimator, SVC | SVR | Centroid | KNeighborsRegressor):
        assert outputs == pytest.approx(predict_directly(estimator), abs=1e-5)


def test_custom_class_loads_only_with_its_plugin_under_any_module_name():
    archive = dump_estimator(fit_plugin(Centroid()))
    with pytest.raises(MissingPluginError, match="Centroid"):
        load_estimator(archive, NOT_LOADED)
    notebook_class = type("Centroid", (Centroid,), {"__module__": "not_importable"})
    assert type(load_estimator(archive, create_plugin(notebook_class())).estimator) is notebook_class


def test_load_estimator_imports_no_module_that_the_archive_names(tmp_path, monkeypatch):
    (tmp_path / "unloaded_plugin.py").write_text("class GaussianNB: pass")
    monkeypatch.syspath_prepend(tmp_path)
    buffer = io.BytesIO()
    with (
        ZipFile(io.BytesIO(dump_estimator(fit_plugin(GaussianNB())))) as source,
        ZipFile(buffer, "w") as copy,
    ):
        for name in source.namelist():
            module_names = (
                json.dumps(module).encode() for module in ("sklearn.naive_bayes", "unloaded_plugin")
            )
            copy.writestr(name, source.read(name).replace(*module_names))
    with pytest.raises(TypeError, match="unloaded_plugin.GaussianNB"):
        load_estimator(np.frombuffer(buffer.getvalue(), np.uint8), NOT_LOADED)
    assert "unloaded_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("left_child", 0, "child"),
        ("right_child", 999, "child"),
        ("feature", 20, "feature"),
        ("left", 999, "child"),
        ("feature_idx", -1, "feature"),
    ],
)
def test_load_estimator_rejects_tree_indices_that_are_out_of_bounds(field, value, problem):
    if field in ("left", "feature_idx"):
        fitted = fit_plugin(HistGradientBoostingClassifier(max_iter=1))
        nodes = fitted.estimator._predictors[0][0].nodes
    else:
        fitted = fit_plugin(DecisionTreeClassifier())
        nodes = fitted.estimator.tree_.__getstate__()["nodes"]
    nodes[field][0] = value
    with pytest.raises(ValueError, match=f"invalid {problem} index"):
        load_estimator(dump_estimator(fitted), NOT_LOADED)


@pytest.mark.parametrize(
    ("estimator", "kind", "message"),
    [
        (Ridge(), "classifier", "must return a scikit-learn classifier, but returned Ridge"),
        (Ridge, "regressor", "must return a scikit-learn regressor"),
        (LabelsOnly(), None, "must return a classifier with decision_function or predict_proba"),
        (LinearSVC(C=-1), None, "raised InvalidParameterError"),
        (Centroid("raises"), None, r"raised KeyError in .*, line \d+"),
        (Centroid("shape"), None, r"must return the shape \(\d+,\) from decision_function"),
        (Centroid("unstorable"), None, ".* cannot be stored without pickle"),
        (make_pipeline(FunctionTransformer(lambda rows: rows**2), Ridge()), None, ".* cannot be stored"),
    ],
)
def test_validate_estimator_plugin_refuses_unusable_estimators(estimator, kind, message):
    with pytest.raises(PluginError, match=f"plugin 'mine' {message}"):
        validate_estimator_plugin(create_plugin(estimator, kind))


def test_validate_estimator_plugin_only_warns_if_the_trial_data_is_too_small(monkeypatch):
    monkeypatch.setattr(estimator_validation, "TRIAL_SHAPES", ((100, 20), (100, 40)))
    messages = []
    monkeypatch.setattr(estimator_validation.logger, "warning", messages.append)
    for component_count in 30, 50:
        validate_estimator_plugin(create_plugin(make_pipeline(PCA(component_count), Ridge())))
    [message] = messages
    assert "n_components=50" in message


def test_fit_box_estimator_samples_a_large_class_and_skips_a_tiny_one(monkeypatch):
    monkeypatch.setattr(estimator_regression, "MAX_FEATURE_BYTES", ROWS[:50].nbytes)
    plugin = create_plugin(KNeighborsRegressor(1))
    examples = [
        ImageExamples(ArrayFeatures(ROWS), regions, DELTAS[regions])
        for regions in np.split(np.arange(120), 24)
    ]
    options = {"plugin": plugin, "class_names": ["cat"]}
    _, _, archive = estimator_regression.fit_box_estimator(0, examples, 2.0, **options)
    is_memorized = np.isclose(load_estimator(archive, plugin)(ROWS), DELTAS).all(axis=1)
    assert is_memorized.sum() == 50
    weights, bias, archive = estimator_regression.fit_box_estimator(0, examples[:1], 2.0, **options)
    assert (weights.any(), bias.any(), archive) == (False, False, None)
