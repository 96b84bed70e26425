"""Detecting that rcnn's own source was edited after Python imported it.

Fingerprints read the files. A process that still runs the previous code, such as a notebook's kernel, would
store its results under the keys of the edited code.
"""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

from rcnn.stages.common.errors import RcnnError

# By a module's name: its file, and the file's modification time when the module was first recorded.
_imported_files: dict[str, tuple[str, int]] = {}


def record_imported_sources() -> None:
    """Record the files of the rcnn modules that were imported since the last call."""
    for name, module in sys.modules.copy().items():
        if name.startswith("rcnn.") and name not in _imported_files and module.__file__:
            with suppress(OSError):
                _imported_files[name] = module.__file__, os.stat(module.__file__).st_mtime_ns


def validate_imported_sources(file_names: Collection[str]) -> None:
    """Raise RcnnError if one of a fingerprint's `file_names`, such as "stages/svm.py", needs a new import."""
    for name, (path, modification_time) in _imported_files.copy().items():
        file_name = name.removeprefix("rcnn.").replace(".", "/") + ".py"
        is_used = file_name in file_names or f"pipeline/{file_name}" in file_names
        if is_used and os.stat(path).st_mtime_ns != modification_time:
            raise RcnnError(
                f"{path} changed after Python imported it, so its previous code would run. "
                "Restart Python, or the notebook's kernel."
            )
