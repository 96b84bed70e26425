"""Classifier and regressor plugins, through the command line."""

import pickle
import re
import sys
from dataclasses import replace

import pytest
from experiments import MIN_TRAINED_MAP, rcnn, train_and_evaluate_model

from rcnn import Detector, RcnnError
from rcnn.inference.model_file import read_model_file, write_model_file
from rcnn.stages.common.components import CLASSIFIERS, REGRESSORS

PLUGIN = """
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import rcnn


class Squashed(ClassifierMixin, BaseEstimator):
    def __init__(self, max_width=None):
        self.max_width = max_width

    def fit(self, rows, targets):
        assert rows.shape[1] <= (self.max_width or np.inf)
        self.model_ = LogisticRegression().fit(rows, targets)
        return self

    def decision_function(self, rows):
        return np.arcsinh(self.model_.decision_function(rows))


@rcnn.register_classifier("logistic")
def create_logistic():
    return LogisticRegression(alpha=100, max_iter=20, tol=0)


@rcnn.register_classifier("squashed")
def create_squashed(max_width=None):
    return Squashed(max_width)


@rcnn.register_regressor("linear")
def create_linear():
    return Ridge(300)


@rcnn.register_regressor("neighbors")
def create_neighbors():
    return KNeighborsRegressor()


@rcnn.register_regressor("wrong")
def create_wrong():
    return LogisticRegression()
"""


@pytest.fixture
def plugin_options(tmp_path):
    """The options that load `PLUGIN`, up to `--set`."""
    path = tmp_path / "estimator_plugin.py"
    path.write_text(PLUGIN)
    return "--plugin", path, "--set"


def test_linear_plugins_are_stored_as_plain_arrays_and_warn_once(shared_project, plugin_options):
    project = shared_project
    expected_parts = read_model_file(project.model_path).parts
    options = *plugin_options, "svm.classifier=logistic", "regress.method=linear", "svm.c=1"
    stderr = project.run("train", "-o", project.model_path, *options).stderr
    assert stderr.count("ConvergenceWarning") == 1
    assert "the classifier plugin 'logistic' does not use svm.c." in stderr
    assert "does not use svm.classifier" not in stderr
    assert project.run_json("evaluate", *options)["map_voc07"] > MIN_TRAINED_MAP

    parts = read_model_file(project.model_path).parts
    assert parts["classifier"].keys() == expected_parts["classifier"].keys()
    # The preset's own regressor is ridge regression with the same penalty.
    for name, expected in expected_parts["regressor"].items():
        assert abs(parts["regressor"][name] - expected).max() < 1e-3 * abs(expected).max()

    report_path = project.directory / "report.html"
    project.run("report", "-o", report_path, *options)
    assert "Ranking error on new negatives" in report_path.read_text()


def test_model_with_a_custom_class_reproduces_its_run_and_needs_its_plugin(project, plugin_options):
    options = *plugin_options, "svm.classifier=squashed", "regress.method=neighbors"
    assert train_and_evaluate_model(project, *options) > MIN_TRAINED_MAP
    image_path = project.get_image_path("train003")
    explanation_path = project.directory / "explanation.jpg"
    rcnn("explain", "--model", project.model_path, "-o", explanation_path, image_path)
    assert explanation_path.exists()

    del REGRESSORS._components["neighbors"]
    detector = Detector.load(project.model_path)
    assert set(detector(image_path).labels) == set(project.read_ground_truth("train003")[0])

    model_file = read_model_file(project.model_path)
    regressor = model_file.parts["regressor"]
    truncated = regressor | {"estimator_0": regressor["estimator_0"][:100]}
    with pytest.raises(RcnnError, match="regressor plugin 'neighbors' cannot be loaded"):
        Detector(replace(model_file, parts=model_file.parts | {"regressor": truncated}))

    pickled_detector = pickle.dumps(detector)
    del CLASSIFIERS._components["squashed"]
    del sys.modules["estimator_plugin"]
    assert pickle.loads(pickled_detector)(image_path) == detector(image_path)
    with pytest.raises(RcnnError, match="needs the classifier plugin 'squashed', with its class Squashed"):
        Detector.load(project.model_path)

    regressor["estimator_99"] = regressor["estimator_0"]
    write_model_file(project.model_path, model_file)
    with pytest.raises(RcnnError, match="regressor/estimator_99 has no class"):
        read_model_file(project.model_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("svm.classifier=logistic", "regress.method=wrong"), "'wrong' must return a scikit-learn regressor"),
        (
            ("svm.classifier=squashed", "svm.squashed.max_width=99"),
            "Class .*: The classifier plugin 'squashed' raised",
        ),
        (("svm.classifier=logistic", "--preset", "fast"), "cannot use the classifier plugin 'logistic'"),
        (("regress.method=linear", "--preset", "faster"), "cannot use the regressor plugin 'linear'"),
    ],
)
def test_failing_plugin_is_named_and_builds_no_artifact(shared_project, plugin_options, options, message):
    expected_artifacts = shared_project.list_artifacts()
    stderr = shared_project.run("evaluate", *plugin_options, *options, ok=False).stderr
    assert re.search(message, stderr)
    assert shared_project.list_artifacts() == expected_artifacts
