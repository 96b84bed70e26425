"""Files that start with the digest of their content, so that corruption is detected on reading."""

from pathlib import Path

from rcnn.files import DIGEST_LENGTH, digest_bytes, write_atomic


def write_checksummed(path: Path, content: bytes) -> None:
    """Write `content` atomically, prefixed with its digest."""
    write_atomic(path, digest_bytes(content).encode() + content)


def read_checksummed(path: Path) -> bytes | None:
    """Return the content, or None if the file is missing, unreadable or does not match its digest."""
    try:
        with path.open("rb") as file:
            digest, content = file.read(DIGEST_LENGTH), file.read()
    except OSError:
        return None
    return content if digest_bytes(content).encode() == digest else None
