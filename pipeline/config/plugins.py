"""Registering and loading plugins: functions in a user's file that become choices of a setting."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from rcnn.files import digest_value
from rcnn.stages.common import components
from rcnn.stages.common.component import SUPPLIED_KEYWORDS, Component, ComponentRegistry, describe_exception
from rcnn.stages.common.errors import RcnnError

ENTRY_POINT_GROUP = "rcnn.plugins"
LOAD_ADVICE = "--plugin FILE (PLUGIN=FILE with make), or by running its code in Python"

type Decorator[Function] = Callable[[Function], Function]


def register_dataset_format[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function `(path) -> dicts` the choice `data.format=<name>`, which `auto` also tries.

    `path` is the dataset's directory or label file. A dict has `image`, a path that is absolute or relative
    to that directory; `boxes`, `(n, 4)` `[x1, y1, x2, y2]` in pixels; `labels`, `n` class names; and
    optionally a `split` name and `n` `difficult` flags. For another format, the function returns nothing.
    """
    return _create_decorator(components.DATASET_FORMATS, name)


def register_proposals[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function `(image) -> boxes` the choice `proposals.method=<name>`.

    `image` is uint8 RGB `(H, W, 3)`. `boxes` are `(n, 4)` `[x1, y1, x2, y2]` in its pixels, best first. They
    are clipped to the image, and cut to `proposals.limit`.
    """
    return _create_decorator(components.PROPOSAL_METHODS, name)


def register_backbone[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function `() -> nn.Module` the choice `backbone.name=<name>`."""
    return _create_decorator(components.BACKBONES, name)


def register_classifier[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function that returns an unfitted scikit-learn classifier the choice `svm.classifier=<name>`."""
    return _create_decorator(components.CLASSIFIERS, name)


def register_regressor[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function that returns an unfitted scikit-learn regressor the choice `regress.method=<name>`."""
    return _create_decorator(components.REGRESSORS, name)


def register_nms[Function: Callable[..., Any]](name: str) -> Decorator[Function]:
    """Make a function `(boxes, scores) -> (indices, scores)` the choice `detect.nms_method=<name>`.

    It gets one class's `(n, 4)` boxes in one image, and their `(n,)` probabilities. It returns the `(k,)`
    indices of the boxes to keep, and their `(k,)` final scores in [0, 1], in any order.
    """
    return _create_decorator(components.NMS_METHODS, name)


def load_plugin(source: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module by its dotted name, so that its functions register."""
    path = Path(source).expanduser()
    if path.is_file():
        _run_file(path.resolve())
    elif path.suffix.lower() in (".py", ".ipynb") or not re.fullmatch(r"\w+(\.\w+)*", str(source)):
        raise RcnnError(f"There is no plugin file {source}.")
    else:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        with _translate_load_errors(str(source)):
            importlib.import_module(str(source))


def find_component(registry: ComponentRegistry, name: str) -> Component | None:
    """Return the component `name`, which an installed package may provide."""
    if name not in registry:
        load_installed_plugins()
    return registry.get(str(name)) if name in registry else None


@cache
def load_installed_plugins() -> None:
    """Import the entry points of `ENTRY_POINT_GROUP`, once per process."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with _translate_load_errors(entry_point.value):
            entry_point.load()


def is_setting_value(value: Any) -> bool:
    """Return whether a settings file can hold `value`."""
    if type(value) in (tuple, list):
        return all(map(is_setting_value, value))
    return value is None or type(value) in (bool, int, float, str)


def _create_decorator[Function: Callable[..., Any]](
    registry: ComponentRegistry, name: str
) -> Decorator[Function]:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][\w-]*", name, re.ASCII | re.IGNORECASE):
        raise RcnnError(
            f"A {registry.kind} plugin needs a name of letters, digits, - and _ as the decorator's argument, "
            f"got {name!r}."
        )

    def register(function: Function) -> Function:
        registry.register(name.lower(), function, _get_default_parameters(function, registry, name))
        return function

    return register


def _get_default_parameters(
    function: Callable[..., Any], registry: ComponentRegistry, name: str
) -> dict[str, Any]:
    """Return the keyword parameters that become settings, after checking that rcnn can call `function`."""
    signature = inspect.signature(function)
    supplied = {keyword: None for keyword in SUPPLIED_KEYWORDS if keyword in signature.parameters}
    try:
        bound = signature.bind(*registry.inputs, **supplied).arguments
    except TypeError as error:
        raise RcnnError(
            f"The {registry.kind} plugin {name!r} must take ({', '.join(registry.inputs)}), and any other "
            f"parameter needs a default: {error}."
        ) from None
    return {
        key: parameter.default
        for key, parameter in signature.parameters.items()
        if key not in bound
        and parameter.kind != parameter.POSITIONAL_ONLY
        and is_setting_value(parameter.default)
    }


def _run_file(path: Path) -> None:
    """Run a file as the module that `import` would give, beside its siblings. Bytecode is not cached."""
    if path.suffix.lower() == ".ipynb":
        raise RcnnError(f"{path} is a notebook. Copy the plugin's functions to a .py file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = re.sub(r"\W", "_", path.stem)
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = spec.origin if (spec := importlib.util.find_spec(name)) else str(path)
    if (
        not origin or Path(origin).resolve() != path
    ):  # As for `select.py`: the name belongs to another module.
        name += f"_{digest_value(str(path))[:8]}"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = str(path)
    with _translate_load_errors(str(path)):
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))


@contextmanager
def _translate_load_errors(source: str) -> Iterator[None]:
    try:
        yield
    except RcnnError as error:
        raise RcnnError(f"{source}: {error}") from None
    except (Exception, SystemExit) as error:
        raise RcnnError(f"The plugin {source} failed to load: {describe_exception(error, source)}") from error
