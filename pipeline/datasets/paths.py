"""Path manipulation. Paths are strings with forward slashes, because pathlib is too slow here."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from rcnn.datasets.images.header import IMAGE_SUFFIXES


def make_absolute(path: str | Path) -> str:
    """Return `path` as an absolute path with `~` expanded. Symbolic links are not resolved."""
    return Path(os.path.abspath(os.path.expanduser(path))).as_posix()


def get_parent(path: str) -> str:
    """Return `a/b` for `a/b/c.jpg`."""
    return path.rpartition("/")[0]


def get_name(path: str) -> str:
    """Return `c.jpg` for `a/b/c.jpg`."""
    return path.rpartition("/")[2]


def get_stem(path: str) -> str:
    """Return `c` for `a/b/c.jpg`."""
    name = get_name(path)
    return name.rpartition(".")[0] or name


def get_suffix(path: str) -> str:
    """Return `.jpg` for `a/b/c.JPG`."""
    return path[path.rfind(".") :].lower()


def strip_image_suffix(path: str) -> str:
    """Return `path` without its suffix if that is one of `IMAGE_SUFFIXES`, else unchanged."""
    return path.rpartition(".")[0] if get_suffix(path) in IMAGE_SUFFIXES else path


def fold_case(name: str) -> str:
    """Return a key that is equal for the names that Windows or macOS treat as equal."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def decode_file_name(name: str) -> str:
    """Return the path in a URL or percent-encoded `name`: `shelf/a b.jpg` for `/data/?d=shelf/a%20b.jpg`."""
    if "?" in name:
        path, _, query = name.partition("?")
        if query.startswith("d="):  # Label Studio's local storage
            name = query.removeprefix("d=")
        elif "://" in path:
            name = path
    return unquote(name).replace("\\", "/") if "%" in name else name


def count_common_parts(first: Iterable[str], second: Iterable[str]) -> int:
    """Return the number of leading path components that are equal in `first` and `second`."""
    return sum(takewhile(bool, map(eq, first, second)))


def get_drive(path: str) -> str:
    """Return the case-normalized Windows drive of `path`, or "" on other systems."""
    return os.path.normcase(os.path.splitdrive(path)[0])


def find_common_directory(anchor: str, directories: Iterable[str]) -> str:
    """Return the deepest directory that contains `anchor` and those of `directories` on the same drive."""
    drive = get_drive(anchor)
    on_drive = [f"{directory}/" for directory in (anchor, *directories) if get_drive(directory) == drive]
    return os.path.commonpath(on_drive).replace(os.path.sep, "/")


def strip_root(path: str, root: str) -> str:
    """Return `path` relative to its ancestor `root`, or unchanged if it is on another drive."""
    return path[len(root.rstrip("/")) + 1 :] if get_drive(path) == get_drive(root) else path


def get_output_names(images: Sequence[Path], inputs: Sequence[Path] = ()) -> list[str]:
    """Return the paths of `images` relative to the common ancestor of them and the directories in `inputs`.

    If the images span several drives, each name starts with a directory named after its drive.
    """
    paths = [os.path.abspath(image) for image in images]
    directories = {os.path.dirname(path) for path in paths}
    anchors = {get_drive(directory): directory for directory in sorted(directories)}
    directories.update(os.path.abspath(path) for path in inputs if path.is_dir())
    roots = {drive: find_common_directory(anchor, directories) for drive, anchor in anchors.items()}
    names = []
    for path in paths:
        drive = get_drive(path)
        prefix = re.sub(r"\W+", "-", drive).strip("-") + "/" if len(roots) > 1 else ""
        names.append(prefix + strip_root(path, roots[drive]).replace(os.path.sep, "/"))
    return names
