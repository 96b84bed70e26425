"""Logged file system access: listing directories and reading label files.

The loader and the readers access files only through this module, or call `log_file_read` first. The access
log therefore covers every input of a dataset, and a cached dataset is valid while `is_unchanged` holds.
"""

import json
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rcnn.datasets.images.header import IMAGE_SUFFIXES
from rcnn.datasets.paths import get_suffix
from rcnn.datasets.types import Problem
from rcnn.files import digest_value, get_stat_signature, has_settled
from rcnn.stages.common.errors import RcnnError

MAX_FILE_COUNT = 3_000_000
MAX_IMAGE_LABEL_BYTES = 8 << 20
MAX_DATASET_LABEL_BYTES = 1 << 30

# The manifest of exported detections, which are otherwise indistinguishable from ground truth.
EXPORT_MANIFEST = "rcnn-detections.jsonl"
UNSUPPORTED_IMAGE_SUFFIXES = frozenset({".heic", ".heif", ".avif", ".gif", ".jp2", ".jxl", ".dng"})
UNSUPPORTED_IMAGE = "Image in an unsupported format, skipped (convert it to JPEG or PNG)"
OUT_OF_MEMORY = "it does not fit into memory; divide it into several files"

_IGNORED_DIRECTORIES = frozenset({"__macosx", "segmentationclass", "segmentationobject", "@eadir"})
# These files mark a cache directory and a virtual environment.
_IGNORE_MARKERS = frozenset({"CACHEDIR.TAG", "pyvenv.cfg"})

# The observed state per access type (a key of `_STATE_READERS`) and path.
AccessLog = dict[str, dict[str, object]]

_active_log: ContextVar[AccessLog | None] = ContextVar("access_log", default=None)


class LabelError(RcnnError):
    """A label file that cannot be read. `reason` is a clause that refers to the file as "it"."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"{file}: {reason}.")
        self.file = file
        self.reason = reason


class NotLabelsError(LabelError):
    """A well-formed file that does not contain labels."""


@dataclass
class Listing:
    """The absolute paths of the files in a directory, by type."""

    images: list[str] = field(default_factory=list)
    unsupported_images: list[str] = field(default_factory=list)
    manifests: list[str] = field(default_factory=list)
    # All other files. Any of them may contain labels.
    files: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def list_directory(root: str, *, recursive: bool = True) -> Listing:
    """List the visible files in `root`. Symbolic links are followed, and each directory is visited once."""
    listing = Listing()
    pending = deque([root])
    visited = set()
    file_count = 0
    while pending:
        directory = pending.pop()
        _log_access("children", directory)
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        try:
            with os.scandir(directory) as scan:
                children = sorted(scan, key=lambda child: child.name)
        except OSError as error:
            listing.problems.append(Problem("Unreadable directory, skipped", directory, str(error.strerror)))
            continue
        if directory != root and any(child.name in _IGNORE_MARKERS for child in children):
            continue
        file_count += len(children)
        if file_count > MAX_FILE_COUNT:
            raise RcnnError(f"{root} has over {MAX_FILE_COUNT:,} files. Pass the dataset's directory.")
        for child in children:
            if child.name.startswith((".", "~$")):
                continue
            path = f"{directory.rstrip('/')}/{child.name}"
            if child.is_symlink() and not os.path.exists(path):
                listing.problems.append(Problem("Broken link, skipped", path, f"to {os.readlink(path)}"))
            elif child.is_file():
                _add_file(listing, path, child.name)
            elif child.is_dir() and recursive and child.name.lower() not in _IGNORED_DIRECTORIES:
                if not child.is_symlink():
                    pending.append(path)
                elif not Path(real_path).is_relative_to(os.path.realpath(path)):
                    pending.appendleft(path)  # Links are visited last, so that real paths take precedence.
    listing.images.sort()
    listing.files.sort()
    return listing


def _add_file(listing: Listing, path: str, name: str) -> None:
    suffix = get_suffix(name)
    if suffix in IMAGE_SUFFIXES:
        listing.images.append(path)
    elif suffix in UNSUPPORTED_IMAGE_SUFFIXES:
        listing.unsupported_images.append(path)
        listing.problems.append(Problem(UNSUPPORTED_IMAGE, path))
    elif name == EXPORT_MANIFEST:
        listing.manifests.append(path)
    else:
        listing.files.append(path)


def list_names(directory: str) -> list[str]:
    """Return the sorted names of all entries of `directory`, or none if it is not readable."""
    _log_access("children", directory)
    return sorted(os.listdir(directory)) if os.access(directory, os.R_OK | os.X_OK) else []


def list_subdirectories(directory: str) -> list[str]:
    """Return the sorted paths of the visible directories in `directory`."""
    names = [name for name in list_names(directory) if name.lower() not in _IGNORED_DIRECTORIES]
    return list(filter(is_directory, (f"{directory.rstrip('/')}/{name}" for name in names if name[0] != ".")))


def is_file(path: str) -> bool:
    """Return `os.path.isfile(path)`, and log the access."""
    _log_access("type", path)
    return os.path.isfile(path)


def is_directory(path: str) -> bool:
    """Return `os.path.isdir(path)`, and log the access."""
    _log_access("type", path)
    return os.path.isdir(path)


def is_unsupported_image(path: str) -> bool:
    """Return whether the suffix of `path` denotes an image format that is not decoded, such as HEIC."""
    return get_suffix(path) in UNSUPPORTED_IMAGE_SUFFIXES


def read_bytes(path: str, *, max_bytes: int = MAX_DATASET_LABEL_BYTES) -> bytes:
    """Return the content of a file. Raise `LabelError` if it is unreadable or larger than `max_bytes`."""
    log_file_read(path)
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise LabelError(path, f"it is over the limit of {max_bytes >> 20:,} MB for its file type")
            return file.read()
    except OSError as error:
        raise LabelError(path, str(error.strerror)) from None


def read_text(path: str, *, max_bytes: int = MAX_DATASET_LABEL_BYTES) -> str:
    """Return the content of a UTF-8 file, without a byte-order mark."""
    try:
        return read_bytes(path, max_bytes=max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise LabelError(path, "it is not UTF-8 text; save it with the encoding UTF-8") from None


def read_lines(path: str, *, max_bytes: int = MAX_DATASET_LABEL_BYTES) -> list[str]:
    """Return the stripped lines of a UTF-8 file, including empty ones."""
    return [line.strip() for line in read_text(path, max_bytes=max_bytes).splitlines()]


def read_json(path: str, *, object_hook: Callable[[dict[str, Any]], object] | None = None) -> object:
    """Return the parsed content of a JSON file. `object_hook` is passed to `json.loads`."""
    try:
        return json.loads(read_text(path), object_hook=object_hook)
    except MemoryError:
        raise LabelError(path, OUT_OF_MEMORY) from None
    except ValueError as error:
        raise LabelError(path, f"it is not valid JSON ({error})") from None
    except RecursionError:
        raise LabelError(path, "it is nested too deeply") from None


@contextmanager
def record_file_access() -> Iterator[AccessLog]:
    """Yield a log that receives every access of the current thread inside the block."""
    log: AccessLog = {access_type: {} for access_type in _STATE_READERS}
    token = _active_log.set(log)
    try:
        yield log
    finally:
        _active_log.reset(token)


def is_unchanged(log: AccessLog) -> bool:
    """Return whether every path in `log` is still in its logged state."""
    return all(
        state is not None and _STATE_READERS[access_type](path) == state
        for access_type, states in log.items()
        for path, state in states.items()
    )


def log_file_read(path: str) -> None:
    """Log that the dataset depends on the content of `path`. Call this before reading the file."""
    _log_access("content", path)


def _log_access(access_type: str, path: str) -> None:
    if (log := _active_log.get()) is not None and path not in log[access_type]:
        log[access_type][path] = _STATE_READERS[access_type](path)


def _get_content_signature(path: str) -> int | None:
    """Return the stat signature, or None if the file is missing or too recent for it to be reliable."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return get_stat_signature(status) if has_settled(status) else None


def _digest_children(directory: str) -> str:
    """Digest the entries: some file systems do not update a directory's mtime when a file is added."""
    try:
        with os.scandir(directory) as scan:
            children = sorted((child.name, child.is_dir(), child.is_file()) for child in scan)
    except OSError:
        return "unreadable"
    return digest_value([os.path.realpath(directory), children])


def _get_file_type(path: str) -> int:
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except (OSError, ValueError):
        return 0


_STATE_READERS: dict[str, Callable[[str], object]] = {
    "children": _digest_children,
    "type": _get_file_type,
    "content": _get_content_signature,
}
