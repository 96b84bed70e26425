"""Running a model in another process: pickling it, and using PyTorch after a fork."""

import os
import pickle
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rcnn.config.presets import get_preset
from rcnn.config.schema import SECTIONS, Settings
from rcnn.engine.hardware import resolve_device
from rcnn.inference.model import Model
from rcnn.inference.model_file import ModelFile
from rcnn.stages.common.components import CLASSIFIERS, REGRESSORS
from rcnn.stages.ops.nonlinear import split_stored_arrays

_IMPORTING_PROCESS_ID = os.getpid()
# At most one entry: `pool.map(detector, paths)` unpickles the same model for every task.
_last_unpickled: dict[tuple[str, bytes], "PicklableModel"] = {}


class PicklableModel:
    """A `Model` that is pickled as its `ModelFile`, whose arrays it shares, and is built on first use.

    Unpickling builds nothing, because an exception there would hang a `multiprocessing.Pool`.
    """

    def __init__(self, model_file: ModelFile, device: str) -> None:
        self.model_file = model_file
        self._device = device
        self._identifier = uuid.uuid4().hex
        self._model: Model | None = None
        self._lock = threading.Lock()

    def get_or_build(self) -> Model:
        """Return the model on this process's device."""
        with self._lock:
            self._model = self._model or call_fork_safe(self._build)
            return self._model

    def _build(self) -> Model:
        return get_preset(self.model_file.preset).build_model(self.model_file, resolve_device(self._device))

    def __reduce__(self) -> tuple[Any, ...]:
        pickled_settings = _pickle_settings(self.model_file)
        without_settings = replace(self.model_file, settings=Settings())
        return _unpickle_model, (self._identifier, pickled_settings, without_settings, self._device)


def call_fork_safe[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, which runs on a new thread if this process was forked.

    OpenMP keeps a pool of threads per calling thread. In a forked process, PyTorch would wait forever for
    those of the parent.
    """
    if os.getpid() == _IMPORTING_PROCESS_ID:
        return function()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def _pickle_settings(model_file: ModelFile) -> bytes:
    """Return a pickle that includes the code of any plugins, also those of nonlinear estimators."""
    settings = model_file.settings
    for registry in CLASSIFIERS, REGRESSORS:
        _, stored = split_stored_arrays(model_file.parts[registry.kind])
        if stored.archives and stored.plugin_name in registry:
            settings = settings.with_overrides({registry.setting_key: stored.plugin_name})
    if not any(component.is_plugin for component in settings.get_components(*SECTIONS)):
        return pickle.dumps(settings)
    from rcnn.store.plugin_pickle import pickle_with_user_code

    return pickle_with_user_code(settings)


def _unpickle_model(
    identifier: str, pickled_settings: bytes, without_settings: ModelFile, device: str
) -> PicklableModel:
    # The settings are part of the key, because they include the global variables that a plugin reads.
    key = identifier, pickled_settings
    if not (model := _last_unpickled.get(key)):
        model = PicklableModel(replace(without_settings, settings=pickle.loads(pickled_settings)), device)
        _last_unpickled.clear()
        _last_unpickled[key] = model
    return model
