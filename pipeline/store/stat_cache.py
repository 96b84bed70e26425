"""Values derived from files, such as their digests, cached for as long as the files are unchanged."""

import marshal
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rcnn.files import digest_file, get_stat_signature, has_settled
from rcnn.store.checksummed import read_checksummed, write_checksummed

# The oldest entries are evicted beyond this count. An image and its artifacts have about eight.
MAX_ENTRY_COUNT = 3_000_000


class StatCache:
    """A cache keyed by path and stat signature. Losing or corrupting its file costs only time."""

    def __init__(self, path: Path | None = None) -> None:
        """Load the cache from `path`. Without one, the cache lasts as long as the process."""
        content = read_checksummed(path) if path else None
        self._path = path
        self._entries: dict[int, Any] = marshal.loads(content) if content else {}
        self._is_dirty = False

    def get_or_compute[Value](
        self, namespace: str, path: str | Path, compute: Callable[[Any], Value]
    ) -> Value:
        """Return `compute(path)`, which must be marshallable. `namespace` identifies the function."""
        status = os.stat(path)
        key = _get_key(namespace, path, status)
        if key in self._entries:
            return self._entries[key]
        value = compute(path)
        if has_settled(status):
            self._set(key, value)
        return value

    def get_digest(self, path: str | Path) -> str:
        """Return the digest of a file's content."""
        return self.get_or_compute("digest", path, digest_file)

    def set_digest(self, path: str, digest: str) -> None:
        """Record the digest of a file that was just written and is never modified."""
        self._set(_get_key("digest", path, os.stat(path)), digest)

    def save(self) -> None:
        """Write the cache if it has changed. A read-only or full disk is not an error."""
        if self._is_dirty and self._path:
            self._is_dirty = False
            if len(self._entries) > MAX_ENTRY_COUNT:
                self._entries = dict(list(self._entries.items())[-MAX_ENTRY_COUNT:])
            with suppress(OSError):
                write_checksummed(self._path, marshal.dumps(self._entries))

    def _set(self, key: int, value: Any) -> None:
        self._entries[key] = value
        self._is_dirty = True


def _get_key(namespace: str, path: str | Path, status: os.stat_result) -> int:
    # The path is included because some file systems have no inode numbers.
    return get_stat_signature(status) ^ zlib.crc32(os.fsencode(f"{namespace}:{path}"))
