"""Fingerprints of plugins, computed from the function objects, because a notebook cell has no source file.

A fingerprint covers a function's bytecode and everything that it refers to: the user's other functions and
classes, and the values of global variables. Comments, line numbers and unrelated functions do not matter.
"""

import dis
import importlib.util
import logging
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from rcnn.files import digest_bytes, digest_value

# These attributes of a class describe its definition, or are caches.
_IGNORED_ATTRIBUTES = {
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__dataclass_fields__",
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}


class PluginFingerprint(NamedTuple):
    digest: str
    # The dotted names of what it uses from rcnn and from installed libraries.
    library_names: set[str]


def fingerprint_function(function: Any) -> PluginFingerprint:
    """Return a plugin's fingerprint. Its own package counts as user code, even if it is installed."""
    describer = _Describer(str(getattr(function, "__module__", "")).partition(".")[0])
    return PluginFingerprint(digest_value(describer.describe(function)), describer.library_names)


@cache
def is_user_file(path: str | None) -> bool:
    """Return whether `path` is outside the standard library and the installed packages."""
    return bool(path) and not os.path.realpath(str(path)).startswith(_list_library_directories())


class _Describer:
    """Turns objects into nested lists of strings that are the same in every process."""

    def __init__(self, package: str) -> None:
        self.library_names: set[str] = set()
        self._package = package
        # The objects themselves are kept, so that no id is reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any, attribute_names: Collection[str] = ()) -> Any:
        """`attribute_names` are the names in the calling code, which select from a module."""
        match value:
            case None | bool() | int() | float() | complex() | str():
                return repr(value)
            case bytes() | bytearray():
                return digest_bytes(bytes(value))
            case tuple():
                return [type(value).__name__, *map(self.describe, value)]
            case set() | frozenset():
                return sorted(digest_value(self.describe(item)) for item in sorted(value, key=repr))
            case CodeType():
                return self._describe_code(value)
            case ModuleType():
                return self._describe_module(value, attribute_names)
        if id(value) in self._visited:
            return ["reference", self._visited[id(value)][0]]
        self._visited[id(value)] = len(self._visited), value
        match value:
            case list():
                return list(map(self.describe, value))
            case dict():
                return [[self.describe(key), self.describe(item)] for key, item in list(value.items())]
            case FunctionType() if self._is_user_module(value.__globals__.get("__name__", "")):
                return self._describe_function(value)
            case type() if self._is_user_module(value.__module__):
                attributes = {
                    key: item for key, item in vars(value).items() if key not in _IGNORED_ATTRIBUTES
                }
                return self.describe((value.__name__, value.__bases__, dict(sorted(attributes.items()))))
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case property():
                return self.describe(value.fget)
            case logging.Logger():
                return "logger"
        return self._describe_library_object(value)

    def _describe_function(self, function: FunctionType) -> Any:
        instructions = [item for code in _walk_code(function.__code__) for item in dis.get_instructions(code)]
        names = {name for code in _walk_code(function.__code__) for name in code.co_names}
        references = {
            item.argval: function.__globals__[item.argval]
            for item in instructions
            if item.opname in ("LOAD_GLOBAL", "LOAD_NAME") and item.argval in function.__globals__
        }
        references.pop("__name__", None)  # The body of every class reads it.
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                references[name] = cell.cell_contents
        package = function.__globals__.get("__package__")
        return [
            self.describe((function.__code__, function.__defaults__, function.__kwdefaults__)),
            {name: self.describe(value, names) for name, value in references.items()},
            [
                self._describe_import(item.argval, package, names)
                for item in instructions
                if item.opname == "IMPORT_NAME"
            ],
        ]

    def _describe_code(self, code: CodeType) -> Any:
        instructions = [item for item in dis.get_instructions(code) if item.opname != "NOP"]
        operations = [
            [item.opname, self.describe(item.argval)]
            for item, following in pairwise([*instructions, instructions[-1]])
            if not (following.opname == "STORE_NAME" and following.argval in _IGNORED_ATTRIBUTES)
        ]
        return [operations, code.co_varnames, code.co_argcount, code.co_exceptiontable.hex()]

    def _describe_import(self, name: str, package: str | None, attribute_names: Collection[str]) -> Any:
        """Describe a module that a function imports when it runs. A library is not imported for this."""
        top_level = name.partition(".")[0]
        spec = importlib.util.find_spec(top_level) if top_level and top_level not in sys.modules else None
        if top_level in sys.modules and not self._is_user_module(top_level):
            self._add_library_names(name, attribute_names)
            return name
        if spec and spec.origin and not is_user_file(spec.origin) and top_level != self._package:
            self.library_names.add(name)
            return name
        descriptions = []
        # The bytecode has the name without its leading dots, so both readings are tried.
        for candidate in {name: None, f"{package}.{name}".rstrip("."): None}:
            with suppress(Exception):  # The plugin reports this when it runs.
                descriptions.append(self.describe(importlib.import_module(candidate), attribute_names))
        return descriptions

    def _describe_module(self, module: ModuleType, attribute_names: Collection[str]) -> Any:
        if not self._is_user_module(module.__name__):
            self._add_library_names(module.__name__, attribute_names)
            return module.__name__
        attributes = {name: vars(module)[name] for name in sorted(attribute_names) if name in vars(module)}
        # Each name is followed once, because modules may import each other.
        return {name: self.describe(value, {*attribute_names} - {name}) for name, value in attributes.items()}

    def _describe_library_object(self, value: Any) -> Any:
        """Describe a library's function or class by its name, and an instance by its type and state."""
        if hasattr(type(value), "__array__") and not isinstance(value, type):
            return self._describe_array(value)
        # Decorators such as `functools.cache`, `staticmethod` and `numba.njit` wrap the user's function.
        wrapped = getattr(value, "__wrapped__", None) or getattr(value, "func", None)
        if callable(value) and hasattr(value, "__qualname__"):
            module_name = str(getattr(value, "__module__", None))
            if self._is_user_module(module_name):
                module_name = "user"
            else:
                self.library_names.add(module_name)
            # A method that is implemented in C, such as `OPTIONS.get`, has its object.
            return [
                module_name,
                value.__qualname__,
                self.describe((wrapped, getattr(value, "__self__", None))),
            ]
        try:
            _, *state = value.__reduce_ex__(2)
        except Exception:  # A lock or an open file has no state to compare.
            state = [wrapped]
        state = [list(item) if isinstance(item, Iterator) else item for item in state]
        return self.describe((type(value), state))

    def _describe_array(self, value: Any) -> Any:
        import numpy as np

        if hasattr(value, "detach"):  # A tensor, whose type numpy may lack.
            value = value.detach().cpu().double()
        array = np.asarray(value)
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        return [str(array.dtype), array.shape, self.describe(content)]

    def _add_library_names(self, module_name: str, attribute_names: Collection[str]) -> None:
        self.library_names.add(module_name)
        if module_name == "rcnn":  # Its public names are defined in other modules.
            package = sys.modules["rcnn"]
            self.library_names |= {
                package._MODULE_NAMES[name] for name in package.__all__ if name in attribute_names
            }

    def _is_user_module(self, name: str) -> bool:
        top_level = name.partition(".")[0]
        if top_level == "rcnn":
            return False
        if top_level == "__main__" or name not in sys.modules:  # A script, a notebook, or unpickled code.
            return True
        module = sys.modules[name]
        is_own_package = top_level == self._package and top_level not in sys.stdlib_module_names
        path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return is_own_package or is_user_file(path)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


@cache
def _list_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    directories += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple(os.path.join(os.path.realpath(directory), "") for directory in directories)
