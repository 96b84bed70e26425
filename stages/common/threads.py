"""Thread parallelism whose results are independent of the thread count."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice

from threadpoolctl import LibController, OpenBLASController, get_cached_controller

from rcnn.stages.common.process_state import share_context

_blas_lock = threading.Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, which avoids oversubscription and fixes the order of summation."""
    blas = get_cached_controller().select(user_api="blas")
    # These libraries have one limit per calling thread. The others have one for the process.
    thread_local_blas = blas.select(internal_api="mkl", threading_layer="openmp")
    with _restore_blas_limits() as original_limits, thread_local_blas.limit(limits=1):
        # On every entry, since an import may have loaded another library after the first.
        for library in blas.lib_controllers:
            if library not in thread_local_blas.lib_controllers:
                original_limits.setdefault(library.filepath, (library, library.num_threads))
                _set_blas_limit(library, 1)
        yield


@share_context
@contextmanager
def _restore_blas_limits() -> Iterator[dict[str, tuple[LibController, int]]]:
    """Yield a dict for each library's controller and original limit, by path. Restore those on exit."""
    original_limits: dict[str, tuple[LibController, int]] = {}
    try:
        yield original_limits
    finally:
        for library, thread_count in original_limits.values():
            _set_blas_limit(library, thread_count)


def _set_blas_limit(library: LibController, thread_count: int) -> None:
    # threadpoolctl ignores all threads but the first that set a limit, and another may have to restore it.
    with _blas_lock:
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(thread_count)
        OpenBLASController.clear_controlling_thread()


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], jobs: int
) -> Iterator[Result]:
    """Yield `function(item)` in input order, computed on `jobs` threads and at most `jobs` items ahead."""
    if jobs == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(jobs) as executor:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_overlapped[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Future[Result], None, None]:
    """Yield the finished futures of `function(item)`, each computed while the next item is produced.

    `items` is advanced on the calling thread, and `function` runs on another, which is idle whenever this
    generator is suspended. An exception from `items` is raised after the futures of all earlier items.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:
        upcoming = list(islice(iterator, 1))
        while upcoming:
            future = executor.submit(function, upcoming.pop())
            error = None
            try:
                upcoming += islice(iterator, 1)
            except Exception as producer_error:
                error = producer_error
            wait([future])
            yield future
            if error is not None:
                raise error


class Prefetcher[Result]:
    """Loads results by index for a mostly sequential consumer, and caches the last one.

    With `ahead`, a background thread loads `index + 1` while the consumer processes `index`. Loads never
    run concurrently.
    """

    def __init__(self, *, ahead: bool) -> None:
        self._executor = ThreadPoolExecutor(1) if ahead else None
        self._cached: dict[int, Result] = {}
        self._prefetched: dict[int, Future[Result]] = {}

    def get(self, load: Callable[[int], Result], index: int) -> Result:
        """Return `load(index)`. `load` is not stored: a bound method would form a reference cycle."""
        if index not in self._cached:
            self._cached = {}
            if self._executor:
                future = self._prefetched.get(index) or self._executor.submit(load, index)
                self._prefetched = {index + 1: self._executor.submit(load, index + 1)}
            self._cached = {index: future.result() if self._executor else load(index)}
        return self._cached[index]
