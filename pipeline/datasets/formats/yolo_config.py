"""The files that configure a YOLO dataset: `data.yaml`, class lists, and Label Studio's `notes.json`."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rcnn.datasets.files import (
    MAX_IMAGE_LABEL_BYTES,
    LabelError,
    NotLabelsError,
    is_directory,
    is_file,
    list_directory,
    list_names,
    read_json,
    read_lines,
    read_text,
)
from rcnn.datasets.formats.parsing import parse_class_name
from rcnn.datasets.paths import (
    decode_file_name,
    fold_case,
    get_name,
    get_parent,
    get_suffix,
    strip_image_suffix,
)
from rcnn.datasets.split_names import mask_split_name, parse_split_name
from rcnn.datasets.types import Problem
from rcnn.stages.common.errors import RcnnError

MAX_YAML_BYTES = 1 << 20
YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_SUFFIXES = (".names", ".labels")

_YAML_NULLS = ("", "~", "null", "None")
_TITLE_PATTERN = re.compile(r"classes|labels|names|categories|(class|label)[ _]?names?|.*\w:", re.IGNORECASE)


class DataYaml(NamedTuple):
    """The content of a `data.yaml`. `root` is its `path` key; `root` and `split_paths` are unresolved."""

    file: str
    class_names: dict[int, str]
    root: str
    split_paths: dict[str, list[str]]
    has_keypoints: bool


def is_class_list(file: str) -> bool:
    """Return whether `file` is named like a text file with one class name per line."""
    return get_name(file).lower() in ("classes.txt", "labels.txt") or get_suffix(file) in CLASS_LIST_SUFFIXES


def declares_classes(file: str) -> bool:
    """Return whether `file` is named like a class list or a YAML file."""
    return get_suffix(file) in YAML_SUFFIXES or is_class_list(file)


def get_notes_path(class_list: str) -> str:
    """Return the path at which Label Studio writes the class ids that belong to `class_list`."""
    return f"{get_parent(class_list)}/notes.json"


def read_class_list(file: str) -> dict[int, str]:
    """Return the class names by id. The id is the 0-based line index, unless `notes.json` gives another."""
    lines = "\n".join(read_lines(file, max_bytes=MAX_IMAGE_LABEL_BYTES)).strip().split("\n")
    if lines == [""]:
        raise LabelError(file, "it names no classes")
    if "" in lines:
        raise LabelError(file, "an empty line makes the class ids ambiguous; remove it")
    is_comment = lines[0].startswith("#") and not all(line.startswith("#") for line in lines)
    if is_comment or _TITLE_PATTERN.fullmatch(lines[0]):
        raise LabelError(file, f"its first line, '{lines[0]}', would be class 0; remove a comment or title")
    names = list(map(parse_class_name, lines))
    categories = _read_notes(get_notes_path(file))
    if names == list(categories.values()):
        return dict(sorted(categories.items()))
    moved = {name for index, name in enumerate(names) if categories.get(index) != name}
    if moved & set(categories.values()) or list(categories) != list(range(len(categories))):
        raise LabelError(
            file,
            f"its classes differ from those in {get_notes_path(file)}, so the class ids are ambiguous. "
            "List the same names in the same order in both, or delete notes.json if the ids are line indices",
        )
    return dict(enumerate(names))


def _read_notes(file: str) -> dict[int, str]:
    """Return the class names by id, in file order; empty if the file is absent or has no `categories`."""
    document = read_json(file) if is_file(file) else None
    if not isinstance(document, dict) or "categories" not in document:
        return {}
    try:
        pairs = [(int(row["id"]), parse_class_name(str(row["name"]))) for row in document["categories"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise LabelError(file, "each of its `categories` needs an integer `id` and a `name`") from None
    categories: dict[int, str] = {}
    for class_id, name in pairs:
        if categories.setdefault(class_id, name) != name:
            raise LabelError(file, f"'{categories[class_id]}' and '{name}' both have the id {class_id}")
    return categories


def find_data_yaml(files: list[str]) -> DataYaml | None:
    """Read the YAML file among `files` that describes a dataset. Raise if there are several that differ."""
    configs = []
    for file in files:
        try:
            if get_suffix(file) in YAML_SUFFIXES:
                configs.append(_read_data_yaml(file))
        except NotLabelsError:
            if get_name(file).lower().startswith("data."):
                raise
    located = [config._replace(file=get_parent(config.file)) for config in configs]
    if any(config != located[0] for config in located):
        choices = " or ".join(shlex.quote(config.file) for config in configs)
        raise RcnnError(f"More than one file describes a YOLO dataset. Choose one with --data: {choices}")
    return configs[0] if configs else None


def _read_data_yaml(file: str) -> DataYaml:
    import yaml

    try:
        text = read_text(file, max_bytes=MAX_YAML_BYTES)
    except LabelError as error:
        raise NotLabelsError(file, error.reason) from None
    try:
        # BaseLoader builds only strings, lists and mappings: it runs no code, and a class `no` stays "no".
        document = yaml.load(text, yaml.BaseLoader) if re.search(r"(?i)\bnames\W*:", text) else None
    except yaml.YAMLError as error:
        raise LabelError(file, f"it is not valid YAML ({' '.join(str(error).split())})") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply") from None
    fields = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "names" not in fields:
        raise NotLabelsError(file, "it has no `names` of classes")

    names = _parse_names(file, fields["names"])
    if isinstance(count := fields.get("nc"), str) and count.isdecimal() and int(count) != len(names):
        raise LabelError(file, f"nc is {count} but there are {len(names)} names")
    split_paths = {
        str(parse_split_name(key)): _parse_paths(file, key, value)
        for key, value in fields.items()
        if mask_split_name(key) == "*"
    }
    root = next(iter(_parse_paths(file, "path", fields.get("path", ""))), "")
    return DataYaml(file, names, root, split_paths, "kpt_shape" in fields)


def _parse_names(file: str, names: Any) -> dict[int, str]:
    try:
        pairs = list(enumerate(names) if isinstance(names, list) else names.items())
        # Each distinct name is parsed once, because YAML aliases can repeat a long string many times.
        parsed = {name: parse_class_name(name) for name in {name for _, name in pairs}}
        return dict(sorted((int(index), parsed[name]) for index, name in pairs))
    except (ValueError, AttributeError, TypeError):
        raise LabelError(file, "`names` must be a list such as [cat, dog], or lines like `0: cat`") from None


def _parse_paths(file: str, key: str, value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise LabelError(file, f"`{key}` must be a path or a list of paths")
    return [path.strip().replace("\\", "/") for path in dict.fromkeys(paths) if path not in _YAML_NULLS]


def list_split_images(config: DataYaml, problems: list[Problem]) -> dict[str, tuple[str, ...]]:
    """Return the splits per image path that `config` lists. Missing paths are appended to `problems`."""
    splits: dict[str, tuple[str, ...]] = {}
    for split, paths in config.split_paths.items():
        for path in paths:
            if not (resolved_path := _resolve_path(path, get_parent(config.file), config.root)):
                problems.append(Problem("A split's directory or list is missing", config.file, path))
                continue
            for image in _iterate_images(resolved_path, config, problems):
                splits[image] = tuple(dict.fromkeys((*splits.get(image, ()), split)))
    return splits


def _iterate_images(path: str, config: DataYaml, problems: list[Problem]) -> Iterator[str]:
    if is_directory(path):
        yield from list_directory(path).images
        return
    if get_suffix(path) != ".txt":
        raise LabelError(config.file, f"{path} is neither a directory of images nor a .txt list of them")
    for line in filter(None, read_lines(path)):
        row = line.strip('"').replace("\\", "/")
        candidates = (
            _resolve_path(name, get_parent(path)) or _resolve_path(name, get_parent(config.file), config.root)
            for name in dict.fromkeys((row, decode_file_name(row)))
        )
        if image := next(filter(None, candidates), None):
            yield image
        elif not row.startswith("#"):
            problems.append(Problem("Listed in a split but not found", path, row))


def _resolve_path(path: str, directory: str, root: str = "") -> str | None:
    """Return the existing absolute path that `path` refers to from `directory` or `directory/root`.

    Trailing parts of `path` are tried too: Roboflow writes an extra `../`, and paths may be foreign.
    """
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    # A bare `images` or image name could belong to any split.
    needs_parent = len(parts) > 1 and (fold_case(parts[-1]) == "images" or path != strip_image_suffix(path))
    tails = ["/".join(parts[start:]) for start in range(len(parts) - needs_parent)]
    literals = [os.path.join(root, path), path]
    descendants = [option for option in literals if not os.path.isabs(option) and not option.startswith("..")]
    for option in (*descendants, *tails[:1], *literals, *tails[1:]):
        candidate = os.path.join(directory, option)
        if not option.startswith("//") and (is_file(candidate) or is_directory(candidate)):
            return Path(os.path.abspath(candidate)).as_posix()
    return _resolve_ignoring_case(parts, directory) if parts else None


def _resolve_ignoring_case(parts: list[str], directory: str) -> str | None:
    """Return the path of `parts` below `directory`, compared case-insensitively. Images are not resolved."""
    for part in parts:
        if not is_directory(directory) or part != strip_image_suffix(part):
            return None
        if not (names := [name for name in list_names(directory) if fold_case(name) == fold_case(part)]):
            return None
        directory = f"{directory}/{names[0]}"
    return directory
