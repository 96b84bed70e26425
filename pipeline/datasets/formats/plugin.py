"""Label formats that a user registers: calling their functions, and validating what they return."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rcnn.config.plugin_parameters import bind_parameters
from rcnn.config.plugins import load_installed_plugins
from rcnn.datasets.formats import FORMATS
from rcnn.datasets.formats.base import ImageRecord, ParsedLabels
from rcnn.datasets.formats.parsing import are_normalized, parse_class_name, parse_flag, parse_number
from rcnn.datasets.split_names import parse_split_name
from rcnn.datasets.types import Box, LabeledObject, Problem
from rcnn.stages.common.component import Component
from rcnn.stages.common.components import DATASET_FORMATS
from rcnn.stages.common.errors import PluginError, RcnnError

_REQUIRED_KEYS = ("image", "boxes", "labels")
_KEYS = (*_REQUIRED_KEYS, "split", "difficult")


def read_plugin_labels(format: Component, target: str, directory: str) -> tuple[str, ParsedLabels] | None:
    """Return the name and the labels of the plugin that reads `target`, or None for the built-in formats.

    `format` is the value of `data.format`. With `auto`, that is the one plugin that returns any box.
    """
    if format.is_plugin:
        labels = _read_labels(format, target, directory)
        if not labels.records:
            raise format.create_error(f"returned no images for {target}. Check data.format and data.path")
        return str(format), labels
    if format != "auto":
        return None
    matches = {}
    try:
        load_installed_plugins()
        for plugin in _list_plugins():
            labels = _read_labels(bind_parameters("data", plugin, format.parameters), target, directory)
            if any(record.objects for record in labels.records):
                matches[str(plugin)] = labels
    except RcnnError as error:
        advice = f"To read {target} without it, set data.format to one of: {', '.join(FORMATS)}."
        raise type(error)(f"{error}\n{advice}") from error.__cause__
    if len(matches) > 1:
        raise RcnnError(f"Several plugins read {target}. Set data.format to one of: {', '.join(matches)}.")
    return next(iter(matches.items()), None)


def format_plugin_hint() -> str:
    """Return the sentence that ends an error about labels that no format reads."""
    if names := ", ".join(_list_plugins()):
        return f"The format plugins ({names}) returned no boxes, or data.format excludes them."
    return "Another format needs a --plugin that uses rcnn.register_dataset_format."


def _list_plugins() -> list[Component]:
    return [format for format in map(DATASET_FORMATS.get, DATASET_FORMATS) if format.is_plugin]


def _read_labels(plugin: Component, target: str, directory: str) -> ParsedLabels:
    """Return one record per image and split. Several dicts may contribute to it."""
    # Which files the plugin reads is unknown, so problems name the plugin instead.
    label_file = f"{directory}/<plugin {plugin}>"
    records: dict[tuple[str, tuple[str, ...]], ImageRecord] = {}
    unknown_keys: set[str] = set()
    for item in _iterate_items(plugin, target):
        name = os.fspath(item["image"]).replace("\\", "/").removeprefix(directory + "/")
        try:
            splits = _parse_splits(item.get("split"))
            objects = _parse_objects(item)
        except ValueError as error:
            raise plugin.create_error(f"returned an invalid dict for {name}: {error}") from None
        records.setdefault((name, splits), ImageRecord(label_file, (name,), splits=splits)).objects += objects
        unknown_keys.update(str(key) for key in item if key not in _KEYS)
    if are_normalized(item.box for record in records.values() for item in record.objects):
        for record in records.values():
            record.is_normalized = True
    problems = [Problem("Unknown key, ignored", label_file, key) for key in sorted(unknown_keys)]
    return ParsedLabels(list(records.values()), problems=problems)


def _iterate_items(plugin: Component, target: str) -> Iterator[Mapping[str, Any]]:
    """Call `plugin`, and yield its dicts, each with a path as `image`."""
    result = plugin(Path(target))
    if result is None:
        return
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise plugin.create_error(f"must yield or return one dict per image, but returned {result!r:.80}")
    image = None
    try:
        # A generator runs the plugin's code only here.
        with plugin.translate_errors():
            for item in result:
                path = item.get("image") if isinstance(item, Mapping) else None
                if not isinstance(path, str | os.PathLike) or not path or "\0" in str(path):
                    raise plugin.create_error(f"must yield dicts with a path as `image`, got {item!r:.80}")
                image = path
                yield item
    except PluginError as error:
        if image is None:
            raise
        raise PluginError(f"{error} The last image that it returned is {image}.") from error.__cause__


def _parse_splits(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str | None):
        raise ValueError(f"`split` must be a name such as 'train', got {value!r:.40}")
    split = (value or "").strip().lower()
    return (parse_split_name(split) or split,) if split else ()


def _parse_objects(item: Mapping[str, Any]) -> list[LabeledObject]:
    for key in _REQUIRED_KEYS:
        if key not in item:
            raise ValueError(f"it has no key {key!r} (an image without objects has empty lists)")
    boxes = list(map(_parse_box, _parse_list(item, "boxes")))
    labels = list(map(_parse_label, _parse_list(item, "labels")))
    flags = [False] * len(boxes) if item.get("difficult") is None else _parse_list(item, "difficult")
    for key, values in ("labels", labels), ("difficult", flags):
        if len(values) != len(boxes):
            raise ValueError(f"`boxes` has length {len(boxes)}, but `{key}` has length {len(values)}")
    return list(map(LabeledObject, labels, boxes, (parse_flag(_convert_array(flag)) for flag in flags)))


def _parse_list(item: Mapping[str, Any], key: str) -> list[Any]:
    values = _convert_array(item[key])
    if not isinstance(values, list | tuple):
        raise ValueError(f"`{key}` must be a list or an array with one entry per box, got {values!r:.40}")
    return list(values)


def _parse_box(value: Any) -> Box:
    box = _convert_array(value)
    if not isinstance(box, list | tuple) or len(box) != 4:
        raise ValueError(f"`boxes` must have the shape (n, 4), as [[x1, y1, x2, y2]], but holds {box!r:.80}")
    try:
        x1, y1, x2, y2 = map(parse_number, box)
    except ValueError as error:
        raise ValueError(f"in the box {box!r:.80}, {error}") from None
    return x1, y1, x2, y2


def _parse_label(value: Any) -> str:
    label = _convert_array(value)
    if not isinstance(label, str | int):
        raise ValueError(f"`labels` must be class names, but holds {label!r:.40}")
    return parse_class_name(str(label))


def _convert_array(value: Any) -> Any:
    """Convert an array, a tensor or a numpy scalar to Python's own types, without importing its library."""
    return value.tolist() if hasattr(value, "tolist") else value
