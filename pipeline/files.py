"""Content digests, stat signatures and atomic writes."""

import hashlib
import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from rcnn.stages.common.errors import RcnnError

DIGEST_LENGTH = 24
# A file that was modified more recently may change again within the resolution of its timestamps.
SETTLED_SECONDS = 2


def digest_bytes(content: bytes) -> str:
    """Return the first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def digest_value(value: Any) -> str:
    """Return the digest of a JSON-serializable value."""
    return digest_bytes(json.dumps(value, sort_keys=True).encode())


def digest_file(path: str | Path) -> str:
    """Return the digest of a file's content."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def get_stat_signature(status: os.stat_result) -> int:
    """Return a hash that changes when the file is modified or replaced."""
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def has_settled(status: os.stat_result) -> bool:
    """Return whether any later write will change the file's timestamps."""
    now = time.time()
    # On Windows `st_ctime` is the creation time. A copied file's `st_mtime` may be in the future.
    return now - status.st_ctime > SETTLED_SECONDS and abs(now - status.st_mtime) > SETTLED_SECONDS


def write_atomic(path: Path, content: bytes, *, scratch_directory: Path | None = None) -> None:
    """Write a temporary file in `scratch_directory` or beside `path`, and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = (scratch_directory or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        temporary_path.write_bytes(content)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_writable(path: Path) -> None:
    """Raise RcnnError if `write_atomic` would fail on `path`, so that a command fails before its work."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if path.exists() and not path.is_file():
        raise RcnnError(f"{path} is not a regular file. Give the path of the file to write.")
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise RcnnError(f"Cannot write {path}: {directory} is not a writable directory.")
