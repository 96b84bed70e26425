"""A trained model as one safetensors file: arrays, and JSON metadata. Reading it runs no code from it."""

import json
import logging
import os
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from isal import isal_zlib

from rcnn.config.plugins import LOAD_ADVICE, find_component
from rcnn.config.presets import get_preset
from rcnn.config.schema import Settings, create_settings, parse_settings
from rcnn.engine.step import ModelParts
from rcnn.files import digest_value, validate_writable, write_atomic
from rcnn.inference.model_validation import validate_model_parts
from rcnn.stages.common.component import Component
from rcnn.stages.common.components import REGISTRIES
from rcnn.stages.common.errors import RcnnError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
# All that detection depends on. None is a path, so a model does not reveal where it was trained.
STORED_SETTINGS = (
    "proposals",
    "warp",
    "backbone.name",
    "backbone.engine",
    "features",
    "pool",
    "heads.pooling",
    "rpn.nms",
    "rpn.candidates",
    "svm.layer",
    "detect",
)
_METADATA_KEY = "rcnn"
_IMAGE_DIGESTS_KEY = "training/image_digests"
# What follows the 8-byte header length in every model file.
_HEADER_PREFIX = b'{"__metadata__":{"rcnn"'


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """The content of a model file."""

    preset: str
    classes: tuple[str, ...]
    settings: Settings
    # `classifier` and `regressor` are in every model.
    parts: ModelParts
    # Identifies pretrained weights. The part `backbone` then holds only the arrays that differ from them.
    backbone_sha256: str
    # The digest of the artifacts and settings that it was assembled from.
    made_from: str
    # The sorted `shorten_digest`s of the training images, as uint64. None in format version 1.
    training_image_digests: np.ndarray | None = None

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ModelFile":
        """Return a copy with these settings, and another `made_from`, so that `rcnn train` replaces it."""
        settings = self.settings.with_overrides(overrides)
        made_from = digest_value([self.made_from, settings.select(*STORED_SETTINGS)])
        return replace(self, settings=settings, made_from=made_from)


def shorten_digest(digest: str) -> int:
    """Return the first 64 bits of a hexadecimal content digest."""
    return int(digest[:16], 16)


def read_model_file(path: Path, *, replaced_keys: Collection[str] = ()) -> ModelFile:
    """Read and validate a model file of this or any earlier format version.

    The plugins that it names must be loaded, except those of `replaced_keys`, which the caller overrides.
    """
    if not path.is_file():
        raise RcnnError(
            f"There is no model file {path}. Name one with --model, or make one with `rcnn train`."
        )
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            if _METADATA_KEY not in (file.metadata() or {}):
                raise ValueError("it has no rcnn metadata")
            metadata = json.loads(file.metadata()[_METADATA_KEY])
            if metadata["version"] > FORMAT_VERSION:
                raise RcnnError(
                    f"{path} has format version {metadata['version']}, from a later release; this one reads "
                    f"up to version {FORMAT_VERSION}. Upgrade classic-rcnn."
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is not iterable)
        if metadata.pop("checksum") != _compute_checksum(metadata, arrays):
            raise ValueError("its checksum is wrong")
        _resolve_plugins(path, metadata, replaced_keys)
        return _parse_model_file(metadata, arrays)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise RcnnError(
            f"{path} is corrupt, or is not a model file ({error}). Copy or train it again."
        ) from None


def write_model_file(path: Path, model_file: ModelFile) -> None:
    """Write `model_file` atomically. It replaces only a model, which it backs up unless that is identical."""
    validate_model_destination(path)
    content = _serialize_model_file(model_file)
    if _has_content(path):
        previous_content = path.read_bytes()
        if previous_content == content:
            return
        write_atomic(_get_backup_path(path), previous_content)
        logger.info(f"The previous model is kept as {_get_backup_path(path)}")
    write_atomic(path, content)


def _serialize_model_file(model_file: ModelFile) -> bytes:
    arrays = {
        f"{part}/{name}": np.asarray(array, order="C")
        for part, part_arrays in model_file.parts.items()
        for name, array in part_arrays.items()
    }
    if model_file.training_image_digests is not None:
        arrays[_IMAGE_DIGESTS_KEY] = model_file.training_image_digests
    metadata = {
        "version": FORMAT_VERSION,
        "preset": model_file.preset,
        "classes": model_file.classes,
        "settings": model_file.settings.select(*STORED_SETTINGS),
        "backbone_sha256": model_file.backbone_sha256,
        "made_from": model_file.made_from,
        "plugins": {
            key: value
            for key, value in model_file.settings.select(*STORED_SETTINGS).items()
            if isinstance(value, Component) and value.is_plugin
        },
    }
    metadata["checksum"] = _compute_checksum(metadata, arrays)
    return safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(metadata)})


def validate_model_destination(path: Path) -> None:
    """Raise RcnnError unless `path` can be written, and the model that it holds, if any, can be backed up."""
    _validate_replaceable(path, "Give another output path, or move it.")
    if _has_content(path):
        _validate_replaceable(_get_backup_path(path), f"Move it: the backup of {path} needs that name.")


def _get_backup_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.previous{path.suffix}")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _validate_replaceable(path: Path, remedy: str) -> None:
    if path.is_symlink():
        raise RcnnError(f"{path} is a symbolic link, so it is not replaced. {remedy}")
    validate_writable(path)
    if _has_content(path):
        with path.open("rb") as file:
            if file.read(8 + len(_HEADER_PREFIX))[8:] != _HEADER_PREFIX:
                raise RcnnError(f"{path} exists and is not a model, so it is not replaced. {remedy}")
    # os.access alone ignores the permission bits for root.
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise RcnnError(f"{path} is read-only, so it is not replaced. {remedy}")


def _compute_checksum(metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    checksum = isal_zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = isal_zlib.crc32(arrays[name].reshape(-1).data, checksum)
    return checksum


def _resolve_plugins(path: Path, metadata: dict[str, Any], replaced_keys: Collection[str]) -> None:
    """Raise RcnnError for the plugins that are missing, and delete the settings of the replaced ones."""
    missing = []
    for key, name in metadata.get("plugins", {}).items():
        registry = REGISTRIES[key]
        if find_component(registry, name):
            continue
        if key not in replaced_keys:
            missing.append(f"the {registry.kind} plugin {name!r}")
        metadata["settings"] = {
            stored_key: value
            for stored_key, value in metadata["settings"].items()
            if stored_key != key and not stored_key.startswith(f"{registry.section}.{name}.")
        }
    if missing:
        raise RcnnError(f"{path} needs {' and '.join(missing)}. Load a plugin with {LOAD_ADVICE}.")


def _parse_model_file(metadata: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> ModelFile:
    image_digests = arrays.pop(_IMAGE_DIGESTS_KEY, None)
    parts: ModelParts = {}
    for key, array in arrays.items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = array
    model_file = ModelFile(
        preset=metadata["preset"],
        classes=tuple(metadata["classes"]),
        settings=create_settings(parse_settings(metadata["settings"])),
        parts=parts,
        backbone_sha256=metadata.get("backbone_sha256", ""),
        made_from=metadata["made_from"],
        training_image_digests=image_digests,
    )
    validate_model_parts(model_file, encoder=get_preset(model_file.preset).encoder)
    return model_file
