"""Thread limits apply while any caller needs them, and are restored after the last."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest
import torch
from threadpoolctl import ThreadpoolController

from rcnn.engine.hardware import limit_native_threads
from rcnn.stages.common.devices import limit_torch_threads


def get_native_thread_counts():
    blas = ThreadpoolController().select(user_api="blas")
    return [cv2.getNumThreads(), *(library.num_threads for library in blas.lib_controllers)]


def get_default_torch_thread_count():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(torch.get_num_threads).result()


@pytest.fixture(autouse=True)
def use_three_threads():
    opencv_count = cv2.getNumThreads()
    torch_count = torch.get_num_threads()
    cv2.setNumThreads(3)
    torch.set_num_threads(3)
    with ThreadpoolController().select(user_api="blas").limit(limits=3):
        yield
    cv2.setNumThreads(opencv_count)
    torch.set_num_threads(torch_count)


def test_overlapping_callers_restore_opencv_and_blas_limits():
    expected = get_native_thread_counts()
    first = limit_native_threads()
    second = limit_native_threads()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        counts_during_second_call = get_native_thread_counts()
        second_thread.submit(second.__exit__, None, None, None).result()
        assert set(counts_during_second_call) == {1}
        assert get_native_thread_counts() == expected


def test_overlapping_callers_restore_torch_limit():
    first = limit_torch_threads(1)
    second = limit_torch_threads(1)
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        count_during_second_call = second_thread.submit(torch.get_num_threads).result()
        second_thread.submit(second.__exit__, None, None, None).result()
        assert count_during_second_call == 1
        assert second_thread.submit(torch.get_num_threads).result() == 3
    assert get_default_torch_thread_count() == 3


def test_nested_torch_limits_are_restored_after_an_exception():
    with limit_torch_threads(2):
        with pytest.raises(ZeroDivisionError), limit_torch_threads(1):
            raise ZeroDivisionError
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == get_default_torch_thread_count() == 3
