"""Storing a fitted estimator without pickle, as a skops archive whose bytes depend only on its state.

An archive is never trusted to declare its types. Loading allows those that skops trusts, `TRUSTED_NAMES`, and
the estimator classes of a plugin that is already loaded. It imports no module that the archive names.
"""

import io
import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
import skops.io
from sklearn.base import BaseEstimator

from rcnn.stages.common.component import Component
from rcnn.stages.ops.estimators import FittedEstimator
from rcnn.stages.ops.tree_validation import TREE_TYPES, validate_trees

# These hold plain data, or are pure functions. The trees' indices are validated after loading.
TRUSTED_NAMES = (
    *(f"{tree_type.__module__}.{tree_type.__name__}" for tree_type in TREE_TYPES),
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
)
# A plugin's class is stored under this module's name, because its own module may be a notebook, may have
# another name later, or may not exist on a Dask worker.
PLUGIN_MODULE = "plugin"
_SCHEMA_NAME = "schema.json"
_plugin_classes = ContextVar[Mapping[str, type]]("plugin_classes")


class MissingPluginError(LookupError):
    """An archive needs the estimator class of a plugin. The argument is the name of the class."""


def __getattr__(name: str) -> type:
    """Resolve a plugin's class for skops, which gets each type as an attribute of a module."""
    if name not in _plugin_classes.get({}):
        raise AttributeError(name)
    return _plugin_classes.get()[name]


def dump_estimator(fitted: FittedEstimator) -> np.ndarray:
    """Return the uint8 archive of an estimator and its feature scale."""
    plugin_types = {(cls.__module__, name) for name, cls in _find_plugin_classes(fitted.plugin).items()}
    schema, files = _read_archive(skops.io.dumps((fitted.estimator, fitted.scale)))
    # skops names objects and files by their memory addresses.
    file_names: dict[str, str] = {}
    for node in _walk_nodes(schema):
        node.pop("__id__", None)
        if "file" in node:
            node["file"] = file_names.setdefault(node["file"], f"{len(file_names)}.bin")
        if (node["__module__"], node["__class__"]) in plugin_types:
            node["__module__"] = PLUGIN_MODULE
    renamed_files = {new_name: files[name] for name, new_name in file_names.items()}
    return np.frombuffer(_write_archive(schema, renamed_files), np.uint8)


def load_estimator(archive: np.ndarray, plugin: Component) -> FittedEstimator:
    """Return the estimator in `archive`. `plugin.target` is None if the plugin is not loaded.

    Raise MissingPluginError, or any other exception for a corrupt archive or an untrusted type.
    """
    content = archive.tobytes()
    schema, files = _read_archive(content)
    plugin_nodes = [node for node in _walk_nodes(schema) if node["__module__"] == PLUGIN_MODULE]
    classes = _find_plugin_classes(plugin) if plugin_nodes and plugin.is_plugin else {}
    for node in plugin_nodes:
        if node["__class__"] not in classes:
            raise MissingPluginError(node["__class__"])
        node["__module__"] = __name__
    if plugin_nodes:
        content = _write_archive(schema, files)
    token = _plugin_classes.set(classes)
    try:
        trusted = [*TRUSTED_NAMES, *(f"{__name__}.{name}" for name in classes)]
        estimator, scale = skops.io.loads(content, trusted=trusted)
    finally:
        _plugin_classes.reset(token)
    validate_trees(estimator)
    return FittedEstimator(estimator, float(scale), plugin)


def _find_plugin_classes(plugin: Component) -> dict[str, type]:
    """Return, by name, the estimator classes outside scikit-learn that a plugin defines or returns."""
    candidates = list(getattr(plugin.target, "__globals__", {}).values())
    # With the default parameters, because a model file stores no others.
    estimator = Component(str(plugin), plugin.kind, plugin.target, {})()
    with plugin.translate_errors():
        candidates += map(type, [estimator, *estimator.get_params().values()])
    return {
        cls.__name__: cls
        for cls in candidates
        if isinstance(cls, type)
        and issubclass(cls, BaseEstimator)
        and not cls.__module__.startswith("sklearn.")
        and cls.__name__ not in globals()  # `__getattr__` could not resolve it.
    }


def _walk_nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the objects of a skops schema."""
    if isinstance(value, dict):
        if isinstance(value.get("__loader__"), str):
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _walk_nodes(item)


def _read_archive(content: bytes) -> tuple[Any, dict[str, bytes]]:
    with ZipFile(io.BytesIO(content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(files.pop(_SCHEMA_NAME)), files


def _write_archive(schema: Any, files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in {_SCHEMA_NAME: json.dumps(schema).encode(), **files}.items():
            archive.writestr(ZipInfo(name), content)  # A `ZipInfo` has a fixed timestamp.
    return buffer.getvalue()
