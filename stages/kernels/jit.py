"""The decorator for numba kernels.

numba invalidates a cached kernel only when the file that defines it changes, so it misses edits to a callee
or a constant in another file. The cache directory is therefore keyed by the digest of this whole package.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
import platformdirs

from rcnn.stages.common.source_digest import digest_source_files

_CACHE_ROOT = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("rcnn") / "numba")
_CACHE_DIRECTORY = _CACHE_ROOT / digest_source_files(Path(__file__).parent)[:16]


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile `function` with `numba.njit(**options)`. Use as `@kernel` or `@kernel(fastmath=True)`.

    The kernel releases the GIL. It is cached in the user's cache directory, so the installation may be
    read-only.
    """
    if function is None:
        return partial(kernel, **options)
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    previous_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_CACHE_DIRECTORY)
    with suppress(RuntimeError):  # No directory is writable, so every process compiles the kernel.
        dispatcher.enable_caching()
    numba.config.CACHE_DIR = previous_directory
    return dispatcher
