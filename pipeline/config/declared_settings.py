"""Restricting a step to the settings that are part of its cache key."""

from collections.abc import Collection
from typing import Any, NoReturn

from rcnn.config.schema import FIELDS, SECTIONS, Settings


class UndeclaredSettingError(Exception):
    """A bug in a step: it uses a setting that is missing from its `setting_keys`."""


class _Undeclared:
    """Replaces a setting's value. It can be copied, as `dataclasses.replace` does, but any use raises."""

    def __init__(self, key: str, step_name: str) -> None:
        self._message = (
            f"The step {step_name} uses {key}, which is not part of its cache key. "
            "Add it to the step's setting_keys."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle and numpy probe for optional protocols
            raise AttributeError(name)
        self._raise_error()

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise UndeclaredSettingError(self._message)


_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONVERSIONS = ("bool", "int", "float", "index", "str", "hash", "array", "neg", "len", "iter", "getitem")
for _name in (*_BINARY_OPERATORS, *(f"r{name}" for name in _BINARY_OPERATORS), *_COMPARISONS, *_CONVERSIONS):
    setattr(_Undeclared, f"__{_name}__", _Undeclared._raise_error)


def restrict_settings(settings: Settings, declared_keys: Collection[str], step_name: str) -> Settings:
    """Return a copy of `settings` in which using a key outside `declared_keys` raises an error."""
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in settings.select(*SECTIONS).items():
        if key in FIELDS:  # A plugin's parameters are part of the value that selects it.
            section, name = key.split(".")
            sections[section][name] = value if key in declared_keys else _Undeclared(key, step_name)
    return Settings(**{name: SECTIONS[name](**values) for name, values in sections.items()})
