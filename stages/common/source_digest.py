"""A content digest of Python source trees."""

import hashlib
from pathlib import Path


def digest_source_files(*directories: str | Path) -> str:
    """Return the hexadecimal SHA-256 of all `.py` files below `directories`.

    It covers each file's bytes and its path relative to its directory, so it is independent of the
    directories' absolute location. The order of `directories` matters: a file below two of them
    belongs to the later one.
    """
    digest = hashlib.sha256()
    for index, directory in enumerate(map(Path, directories)):
        # is_file skips dangling symbolic links, which editors create as lock files.
        paths = [path for path in directory.rglob("*.py") if path.is_file()]
        paths = [path for path in paths if not any(map(path.is_relative_to, directories[index + 1 :]))]
        for name in sorted(path.relative_to(directory).as_posix() for path in paths):
            content = (directory / name).read_bytes()
            digest.update(f"{name}:{len(content)}:".encode() + content)
    return digest.hexdigest()
