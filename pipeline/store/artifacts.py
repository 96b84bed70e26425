"""Artifacts on disk, at `KIND/ab/KEY-DIGEST.h5`.

KEY is the fingerprint of an artifact's inputs, and DIGEST that of its content. One rename publishes both, so
workers share no index, and a corrupt file does not match its name.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rcnn.files import DIGEST_LENGTH, digest_bytes, write_atomic
from rcnn.store.stat_cache import StatCache

# The slashes delimit the names, because a directory's whole listing is searched at once.
_FILE_NAME_PATTERN = re.compile(rf"/([0-9a-f]{{{DIGEST_LENGTH}}})-([0-9a-f]{{{DIGEST_LENGTH}}})\.h5/")


class Artifact(NamedTuple):
    path: str
    key: str
    digest: str


class ArtifactStore:
    """The artifacts below the directory `root`. Directory listings are cached until `refresh`."""

    def __init__(self, root: Path, stat_cache: StatCache) -> None:
        self.root = root
        self.stat_cache = stat_cache
        # Per (kind, key prefix): the directory, and the digests in it by key.
        self._shards: dict[tuple[str, str], tuple[str, dict[str, tuple[str, ...]]]] = {}

    def find(self, kind: str, key: str) -> Artifact | None:
        """Return the intact artifact with this key; the newest, if a forced rerun gave another result."""
        try:
            versions = self._list_versions(kind, key)
            if len(versions) > 1:
                versions.sort(key=lambda version: -os.stat(version.path).st_mtime_ns)
            for version in versions:
                if self.stat_cache.get_digest(version.path) == version.digest:
                    return version
        except FileNotFoundError:
            pass
        return None

    def publish(self, kind: str, key: str, content: bytes, scratch_directory: Path) -> Artifact:
        """Write `content` atomically as the artifact `key`."""
        artifact = self._create_artifact(kind, key, digest_bytes(content))
        write_atomic(Path(artifact.path), content, scratch_directory=scratch_directory)
        return self.register(kind, artifact)

    def link(self, kind: str, source: Artifact, key: str, scratch_directory: Path) -> Artifact:
        """Publish the content of `source` under another key, as a hard link where possible."""
        artifact = self._create_artifact(kind, key, source.digest)
        Path(artifact.path).parent.mkdir(exist_ok=True)
        try:
            os.link(source.path, artifact.path)
        except OSError:
            return self.publish(kind, key, Path(source.path).read_bytes(), scratch_directory)
        return self.register(kind, artifact)

    def register(self, kind: str, artifact: Artifact) -> Artifact:
        """Record an artifact that this process or a worker has just written, and return it."""
        self.stat_cache.set_digest(artifact.path, artifact.digest)
        self._shards.pop((kind, artifact.key[:2]), None)
        return artifact

    def delete(self, kind: str, key: str, *, keep: Artifact | None = None) -> None:
        """Delete every file with this key except `keep`."""
        for version in self._list_versions(kind, key):
            if version != keep:
                Path(version.path).unlink(missing_ok=True)
        self._shards.pop((kind, key[:2]), None)

    def refresh(self) -> None:
        """Drop the cached directory listings, which another run may have outdated."""
        self._shards.clear()

    def list_artifacts(self) -> Iterator[tuple[str, Artifact]]:
        """Yield every artifact with its kind, corrupt ones included."""
        for directory in self.root.glob("*/[0-9a-f][0-9a-f]"):
            kind = directory.parent.name
            for key in _list_digests(str(directory)):
                yield from ((kind, version) for version in self._list_versions(kind, key))

    def _list_versions(self, kind: str, key: str) -> list[Artifact]:
        shard = kind, key[:2]
        if shard not in self._shards:
            directory = os.path.join(self.root, *shard)
            self._shards[shard] = directory, _list_digests(directory)
        directory, digests = self._shards[shard]
        return [
            Artifact(f"{directory}{os.sep}{key}-{digest}.h5", key, digest) for digest in digests.get(key, ())
        ]

    def _create_artifact(self, kind: str, key: str, digest: str) -> Artifact:
        return Artifact(os.path.join(self.root, kind, key[:2], f"{key}-{digest}.h5"), key, digest)


def _list_digests(directory: str) -> dict[str, tuple[str, ...]]:
    digests: dict[str, tuple[str, ...]] = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for key, digest in _FILE_NAME_PATTERN.findall(f"/{'//'.join(os.listdir(directory))}/"):
            digests[key] = (*digests.get(key, ()), digest)
    return digests
