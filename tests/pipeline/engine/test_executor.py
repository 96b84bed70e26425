"""The thread pool of per-image steps."""

import threading
import time

import pytest

from rcnn.engine.executor import map_unordered


def test_map_unordered_waits_for_running_calls_after_an_error():
    has_started = threading.Event()
    finished_indices = []

    def process(index):
        if index == 0:
            has_started.wait()
            raise ValueError("failed")
        has_started.set()
        time.sleep(0.2)
        finished_indices.append(index)

    with pytest.raises(ValueError, match="failed"):
        list(map_unordered(process, range(50), 2))
    indices_at_return = list(finished_indices)
    time.sleep(0.3)
    assert 1 in indices_at_return
    assert finished_indices == indices_at_return
