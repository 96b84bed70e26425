"""Temporary changes to process-wide state, which concurrent threads may request."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

DOWNLOAD_TIMEOUT_SECONDS = 60.0


def share_context[Value](
    create_context: Callable[[], AbstractContextManager[Value]],
) -> Callable[[], AbstractContextManager[Value]]:
    """Reference-count a context manager: the first caller enters it, and the last caller exits it.

    Without that, overlapping callers save each other's temporary value, and restore it permanently.
    """
    lock = threading.Lock()
    stack = ExitStack()
    references: list[Value] = []

    @contextmanager
    def enter_shared_context() -> Iterator[Value]:
        with lock:
            value = references[0] if references else stack.enter_context(create_context())
            references.append(value)
        try:
            yield value
        finally:
            with lock:
                references.pop()
                if not references:
                    stack.close()

    return enter_shared_context


@share_context
@contextmanager
def apply_download_timeout() -> Iterator[None]:
    """Set the default socket timeout, because torch's and torchvision's downloaders take no timeout."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous_timeout)
