"""All settings of an experiment as `section.key`: their names, types and bounds."""

import difflib
import math
import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from rcnn.config.plugin_parameters import (
    bind_parameters,
    get_parameter_keys,
    list_parameter_defaults,
    parse_parameter,
)
from rcnn.config.plugins import LOAD_ADVICE, find_component, load_installed_plugins
from rcnn.stages.backbones.spec import normalize_backbone_name
from rcnn.stages.common.component import Component
from rcnn.stages.common.components import REGISTRIES
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import (
    BackboneSettings,
    DetectSettings,
    FeatureSettings,
    FinetuneSettings,
    HeadSettings,
    PoolSettings,
    ProposalSettings,
    RegressSettings,
    RpnSettings,
    SvmSettings,
    WarpSettings,
    setting,
)


@dataclass(frozen=True)
class DataSettings:
    path: str | None = setting(None, "Dataset directory or annotation file.")
    format: str = setting("auto", "Label format: `voc`, `coco`, `yolo`, `csv` or a plugin; auto = detected.")
    train: str | None = setting(None, "Training split; auto = train, else trainval.")
    test: str | None = setting(None, "Evaluation split; auto = val or valid, else test.")
    holdout: float = setting(
        0.2, "Fraction of the images held out for evaluation if there is no evaluation split.", gt=0, lt=1
    )
    seed: int = setting(0, "Random seed of the holdout split.", ge=0)


@dataclass(frozen=True)
class Settings:
    data: DataSettings = DataSettings()
    proposals: ProposalSettings = ProposalSettings()
    rpn: RpnSettings = RpnSettings()
    warp: WarpSettings = WarpSettings()
    backbone: BackboneSettings = BackboneSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    features: FeatureSettings = FeatureSettings()
    pool: PoolSettings = PoolSettings()
    heads: HeadSettings = HeadSettings()
    svm: SvmSettings = SvmSettings()
    regress: RegressSettings = RegressSettings()
    detect: DetectSettings = DetectSettings()

    def select(self, *names: str) -> dict[str, Any]:
        """Return the values of the named sections and keys, each followed by its plugin's parameters."""
        values = {}
        for key in FIELDS:
            section = key.split(".")[0]
            if key in names or section in names:
                value = values[key] = operator.attrgetter(key)(self)
                if isinstance(value, Component):
                    for parameter_key, name in get_parameter_keys(section, value).items():
                        values[parameter_key] = value.parameters[name]
        return values

    def get_components(self, *names: str) -> list[Component]:
        """Return the implementations that the named sections and keys select."""
        return [value for value in self.select(*names).values() if isinstance(value, Component)]

    def with_overrides(self, values: Mapping[str, Any]) -> "Settings":
        """Return a copy with these values, which `parse_value` has accepted."""
        return create_settings({**self.select(*SECTIONS), **values})


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Settings)}
FIELDS: dict[str, Field[Any]] = {
    f"{name}.{field.name}": field for name, section in SECTIONS.items() for field in fields(section)
}

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def create_settings(values: Mapping[str, Any]) -> Settings:
    """Return the defaults, overridden by values that `parse_value` has accepted."""
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for key, value in {**values, **_bind_components(values)}.items():
        if key in FIELDS:
            section, name = key.split(".")
            sections[section][name] = value
    settings = Settings(**{name: SECTIONS[name](**given) for name, given in sections.items()})
    _validate_combination(settings)
    return settings


def normalize_key(key: str) -> str:
    """Return the canonical spelling of `key`, or raise an RcnnError that suggests the closest one."""
    normalized = key.strip().lower()
    if normalized in FIELDS or normalized in list_parameter_defaults():
        return normalized
    load_installed_plugins()
    parameter_keys = list(list_parameter_defaults())
    if normalized in parameter_keys:
        return normalized
    parts = normalized.split(".")
    if len(parts) == 3 and not any(parts[1] in registry for registry in REGISTRIES.values()):
        raise RcnnError(
            f"There is no setting {key!r}. If {parts[1]} is a plugin, load it with {LOAD_ADVICE}."
        )
    known_keys = [*FIELDS, *parameter_keys]
    candidates = parameter_keys if parts[0] in SECTIONS else known_keys
    suggestions = [known for known in candidates if known.endswith(f".{parts[-1]}")]
    suggestions = suggestions or difflib.get_close_matches(normalized, known_keys, n=1, cutoff=0)
    raise RcnnError(f"There is no setting {key!r}. Did you mean {' or '.join(suggestions)}?")


def parse_value(key: str, value: Any) -> Any:
    """Convert a value from a file, the command line or Python to the setting's type, and check its bounds."""
    value = _convert_to_builtin(value)
    if key not in FIELDS:
        return parse_parameter(key, value)
    if key in REGISTRIES:
        return _parse_choice(key, value)
    value_type: Any = FIELDS[key].type
    if get_origin(value_type) is Literal:
        if str(value).strip().lower() not in get_args(value_type):
            raise RcnnError(f"{key} is {value!r}, but must be one of: {', '.join(get_args(value_type))}.")
        return value.strip().lower()
    if get_origin(value_type) is UnionType:
        if value is None or str(value).strip().lower() == "auto":
            return None
        value_type = get_args(value_type)[0]
    if get_origin(value_type) is tuple:
        parts = value.strip("[] ").split(",") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or not parts:
            example = list(FIELDS[key].default or (128, 256, 512))  # type: ignore[arg-type]
            raise RcnnError(f"{key} is {value!r}, but must be a list such as {example}.")
        return tuple(_parse_scalar(key, part, get_args(value_type)[0]) for part in parts)
    return _parse_scalar(key, value, value_type)


def parse_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with normalized keys and parsed values."""
    return {normalize_key(key): parse_value(normalize_key(key), value) for key, value in values.items()}


def _bind_components(values: Mapping[str, Any]) -> dict[str, Component]:
    """Return the selected components with their parameters from `values`, by the key that selects each."""
    components = {}
    for key, registry in REGISTRIES.items():
        name = values.get(key, FIELDS[key].default)
        if isinstance(name, Component) or name in registry:
            components[key] = bind_parameters(registry.section, registry.get(name), values)
    if components["data.format"] == "auto":  # It tries every plugin, so it needs the parameters of all.
        given = {key: value for key, value in values.items() if key.startswith("data.") and key not in FIELDS}
        components["data.format"] = components["data.format"].with_parameters(given)
    return components


def _convert_to_builtin(value: Any) -> Any:
    """Convert paths, and numpy's scalars and arrays, to Python's own types."""
    if isinstance(value, list | tuple):
        return type(value)(map(_convert_to_builtin, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "dtype", None) in ("float16", "float32") and not value.ndim:
        return float(str(value))  # `tolist` would turn 0.1 into 0.10000000149.
    if hasattr(value, "tolist"):
        return list(map(_convert_to_builtin, value)) if value.ndim else value.tolist()
    return str(value) if isinstance(value, str) else value


def _parse_choice(key: str, value: Any) -> str:
    """Return the name of a registered component, or of a timm backbone."""
    registry = REGISTRIES[key]
    name = str(value).strip().lower()
    if key == "backbone.name" and ("/" in name or not find_component(registry, name)):
        return normalize_backbone_name(_parse_scalar(key, value, str))
    if not find_component(registry, name):
        raise RcnnError(
            f"{key} is {value!r}, but must be one of: {', '.join(registry)}. "
            f"Load a plugin with {LOAD_ADVICE}."
        )
    return name


def _parse_scalar(key: str, given: Any, value_type: Any) -> Any:
    value = given
    if isinstance(given, str) and value_type is bool:
        value = {"true": True, "false": False}.get(given.strip().lower())
    elif isinstance(given, str) or (type(given) is int and value_type is float):
        with suppress(ValueError, OverflowError):
            value = value_type(given)
    if type(value) is not value_type or (value_type is float and not math.isfinite(value)) or value == "":
        hint = " Write decimals with a point, and no separator of thousands." if "," in str(given) else ""
        raise RcnnError(f"{key} is {given!r}, but must be {_TYPE_NAMES[value_type]}.{hint}")
    for name, (compare, description) in _BOUNDS.items():
        bound = FIELDS[key].metadata.get(name)
        if bound is not None and not compare(value, bound):
            raise RcnnError(f"{key} is {value}, but must be {description} {bound}.")
    return value


def _validate_combination(settings: Settings) -> None:
    if 2 * settings.warp.context >= settings.warp.size:
        raise RcnnError("warp.context must be less than half of warp.size, or no pixel is left for the box.")
    if settings.svm.evict_below > settings.svm.hard_above:
        raise RcnnError("svm.evict_below must not be above svm.hard_above, or hard negatives would be lost.")
    if settings.rpn.positive_iou < settings.rpn.negative_iou:
        raise RcnnError("rpn.positive_iou must not be below rpn.negative_iou, or an anchor would be both.")
    if settings.heads.background_iou >= settings.finetune.positive_iou:
        raise RcnnError("heads.background_iou must be below finetune.positive_iou, or nothing is background.")
    if settings.heads.pooling == "max" and settings.pool.context:
        raise RcnnError("heads.pooling=max has no ring of context. Set pool.context=0.")
    if settings.svm.positive_iou < settings.svm.negative_iou:
        raise RcnnError("svm.positive_iou must not be below svm.negative_iou, or a region would be both.")
    if settings.svm.classifier == "softmax" and (settings.finetune.steps == 0 or settings.svm.layer != "fc7"):
        raise RcnnError("svm.classifier=softmax needs svm.layer=fc7 and finetune.steps above 0.")
