"""Loading an experiment's settings from `rcnn.toml`, a settings file and the command line."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcnn.config.presets import DEFAULT_PRESET, get_preset
from rcnn.config.schema import (
    FIELDS,
    SECTIONS,
    Settings,
    create_settings,
    normalize_key,
    parse_settings,
    parse_value,
)
from rcnn.stages.common.errors import RcnnError

if TYPE_CHECKING:
    from rcnn.presets.base import Preset

PROJECT_FILE = Path("rcnn.toml")
BUNDLED_CONFIG_DIRECTORY = Path(__file__).parent
MAX_FILE_BYTES = 100_000


def load_settings(
    *,
    data: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    use_project_file: bool = True,
    directory: str = "",
) -> tuple["Preset", Settings]:
    """Merge the preset's defaults, `rcnn.toml`, the file `config`, `overrides` and `data`, in that order.

    `rcnn.toml` and relative paths are in `directory`, which defaults to the working directory.
    """
    values: dict[str, Any] = {}
    if use_project_file and (directory / PROJECT_FILE).exists():
        values |= read_settings_file(directory / PROJECT_FILE)
    if config:
        values |= read_settings_file(_find_config(os.fspath(config), directory))
    values |= parse_overrides(overrides or {}, directory)
    if data:
        values["data.path"] = os.path.join(directory, os.path.expanduser(data))
    preset_in_file = values.pop("preset", DEFAULT_PRESET)
    selected_preset = get_preset(preset or preset_in_file)
    settings = create_settings(selected_preset.get_defaults(values.get("backbone.name")) | values)
    selected_preset.validate_settings(settings)
    return selected_preset, settings


def split_assignments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the key and value of each `KEY=VALUE`. make passes several as one argument, spaces and all."""
    for argument in arguments:
        for assignment in re.split(r"\s+(?=\w[\w.-]*=)", argument.strip()):
            key, separator, value = assignment.partition("=")
            if not separator:
                raise RcnnError(
                    f"{assignment!r} is no setting. Write KEY=VALUE without spaces, as in svm.c=0.01."
                )
            yield key, value


def parse_overrides(overrides: Mapping[str, Any], directory: str = "") -> dict[str, Any]:
    """Return validated values by `section.key`. Paths are relative to `directory`."""
    return {key: _resolve_path(key, value, directory) for key, value in parse_settings(overrides).items()}


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return a TOML file's validated values by `section.key`, and its `preset`. Paths are relative to it."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise RcnnError(f"{path} is too large for a settings file: the limit is {MAX_FILE_BYTES:,} bytes.")
    values: dict[str, Any] = {}
    try:
        for name, value in _flatten_table(tomllib.loads(content.decode("utf-8-sig"))):
            key = "preset" if name.lower() == "preset" else normalize_key(name)
            if key in values:
                raise RcnnError(f"{key} is set twice.")
            values[key] = (
                value if key == "preset" else _resolve_path(key, parse_value(key, value), path.parent)
            )
    except UnicodeDecodeError:
        raise RcnnError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except RecursionError:
        raise RcnnError(f"{path} is nested too deeply for a settings file.") from None
    except ValueError as error:
        raise RcnnError(
            f"{path} is not valid TOML: {error}. Lines read `key = value`, with decimal points, true and "
            "false in lower case, strings in straight quotes ('single' around backslashes) and # comments."
        ) from None
    except RcnnError as error:
        raise RcnnError(f"{path}: {error}") from None
    return values


def format_project_file(preset: "Preset", values: Mapping[str, Any]) -> str:
    """Return an `rcnn.toml` that sets `values`, and lists the preset's other settings as comments."""
    lines = [
        "# The experiment that `rcnn` and `make` run in this directory. Options override it.",
        "# Lines that start with # show the defaults. Paths are relative to this file.",
        f"preset = {_format_toml_value(preset.name)}",
    ]
    defaults = create_settings(preset.get_defaults(values.get("backbone.name")))
    for section in SECTIONS:
        section_lines = []
        for key, default in defaults.select(section).items():
            if key in FIELDS and (key in values or preset.uses_setting(key)):
                assignment = f"{FIELDS[key].name} = {_format_toml_value(values.get(key, default))}"
                line = assignment if key in values else f"# {assignment}"
                section_lines.append(f"{line:<32} # {FIELDS[key].metadata['description']}")
        for key in sorted(values.keys() - FIELDS.keys()):
            if key.startswith(f"{section}."):
                section_lines.append(f"{key.partition('.')[2]} = {_format_toml_value(values[key])}")
        if section_lines:
            lines += ["", f"[{section}]", *section_lines]
    return "\n".join(lines) + "\n"


def format_setting_value(value: Any) -> str:
    """Return a setting's value as `--set` takes it."""
    return _format_toml_value(value).strip('"')


def _format_toml_value(value: Any) -> str:
    return json.dumps("auto" if value is None else value, ensure_ascii=False)


def _find_config(name: str, directory: str) -> Path:
    bundled_paths = {path.stem: path for path in sorted(BUNDLED_CONFIG_DIRECTORY.glob("*.toml"))}
    path = directory / Path(name).expanduser()
    if path.is_file():
        return path
    if name in bundled_paths:
        return bundled_paths[name]
    raise RcnnError(
        f"There is no settings file {name}. Give a TOML file, or one of: {', '.join(bundled_paths)}."
    )


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _resolve_path(key: str, value: Any, base_directory: str | Path) -> Any:
    """Return a path setting relative to `base_directory`, and any other value unchanged."""
    if key in FIELDS and isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
        raise RcnnError(
            f"{key} is {value!r}, with a control character. Put single quotes around backslashes."
        )
    if key == "backbone.weights" and value.lower() in ("pretrained", "random"):
        return value.lower()
    if key in ("data.path", "backbone.weights") and value is not None:
        return os.path.join(base_directory, os.path.expanduser(value))
    return value
