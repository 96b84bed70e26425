"""The keyword parameters of plugins as settings, with the keys `<section>.<plugin>.<parameter>`."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rcnn.config.plugins import is_setting_value
from rcnn.stages.common.component import Component
from rcnn.stages.common.components import REGISTRIES
from rcnn.stages.common.errors import RcnnError

_KIND_NAMES = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "a string",
    tuple: "a list",
    list: "a list",
}


def get_parameter_keys(section: str, component: Component) -> dict[str, str]:
    """Return the names of a component's parameters by their keys, which are lowercase."""
    if not component.is_plugin:  # `data.format=auto` holds the parameters of several plugins, by key.
        return {key: key for key in component.parameters}
    return {f"{section}.{component}.{name.lower()}": name for name in component.parameters}


def bind_parameters(section: str, component: Component, values: Mapping[str, Any]) -> Component:
    """Return `component` with those of the settings `values` that are its parameters."""
    parameter_keys = get_parameter_keys(section, component)
    return component.with_parameters(
        {parameter_keys[key]: values[key] for key in parameter_keys.keys() & values}
    )


def list_parameter_defaults() -> dict[str, Any]:
    """Return the default of every parameter of every registered plugin, by key."""
    return {
        key: component.parameters[name]
        for registry in REGISTRIES.values()
        for component in map(registry.get, registry)
        for key, name in get_parameter_keys(registry.section, component).items()
    }


def parse_parameter(key: str, given: Any) -> Any:
    """Convert a value to the kind of the parameter's default. With a default of None, any kind is valid."""
    default = list_parameter_defaults()[key]
    value = given
    if isinstance(given, str) and not isinstance(default, str):
        is_list = isinstance(default, tuple | list)
        value = list(map(_parse_text, given.strip("[]() ").split(","))) if is_list else _parse_text(given)
    expected = _KIND_NAMES.get(type(default))
    if not is_setting_value(value) or (expected and _KIND_NAMES.get(type(value)) != expected):
        raise RcnnError(f"{key} is {given!r}, but must be {expected or 'a number, a string or a list'}.")
    if isinstance(value, float) and math.isnan(value):
        raise RcnnError(f"{key} is NaN, but must be a number.")
    # An integer default such as `C=1` admits 0.5 too.
    return type(default)(value) if isinstance(default, float | tuple | list) else value


def _parse_text(text: str) -> Any:
    text = text.strip()
    if text.lower() in ("auto", "none"):
        return None
    for parse in json.loads, float:
        with suppress(ValueError):
            return parse(text.lower() if text.isalpha() else text)
    return text
