"""Timing a block of code."""

import os
import time
from typing import Self


class Timer:
    """Measures wall time in `seconds`, and the CPU time of this process and its children in `cpu_seconds`."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start from zero, even if the timer is running."""
        self._is_running = True
        self._start_cpu_time = _get_cpu_time()
        self._start_time = time.perf_counter()

    def stop(self) -> None:
        """Record the times since `start`, unless the timer is already stopped."""
        if self._is_running:
            self.seconds = time.perf_counter() - self._start_time
            self.cpu_seconds = _get_cpu_time() - self._start_cpu_time
            self._is_running = False


def _get_cpu_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
