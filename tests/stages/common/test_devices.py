import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from any_gpu import on_any_gpu

from rcnn.stages.common.device_batches import AdaptiveBatchSize, DeviceBatchRunner
from rcnn.stages.common.devices import as_tensor, configure_torch
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.threads import Prefetcher, thread_map


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("MPS backend out of memory (MPS allocated: 5.56 GB, max allowed: 6.80 GB)."),
        RuntimeError("Invalid buffer size: 19.45 GB"),
    ],
)
def test_batch_size_is_halved_on_any_device_out_of_memory_error(error):
    def compute_batch(batch):
        if batch.stop - batch.start > max_batch_size:
            raise error
        return batch.start

    max_batch_size = 2
    assert list(AdaptiveBatchSize(8).map(compute_batch, 0, 8)) == [0, 2, 4, 6]
    max_batch_size = 0
    with pytest.raises(RcnnError, match="GPU ran out of memory"):
        list(AdaptiveBatchSize(8).map(compute_batch, 0, 8))


def test_other_runtime_errors_propagate():
    with pytest.raises(RuntimeError, match="size"):
        list(AdaptiveBatchSize(8).map(lambda _: torch.zeros(2) @ torch.zeros(3), 0, 8))


def test_as_tensor_shares_read_only_memory_without_warning():
    array = np.frombuffer(bytes(16), np.float32)
    with warnings.catch_warnings(action="error"):
        assert as_tensor(array, torch.device("cpu")).data_ptr() == array.ctypes.data


@on_any_gpu
def test_device_batch_runner_enqueues_one_call_at_a_time_from_one_thread(device):
    runner = DeviceBatchRunner(torch.device(device), batch_size=2)
    calls = []

    def process_image(index):
        def compute_batch(batch):
            calls.append((index, threading.get_ident()))
            return [torch.arange(batch.start, batch.stop, device=device) + 10 * index]

        return runner.run(compute_batch, 5)[0].tolist()

    assert list(thread_map(process_image, range(4), 4)) == [list(range(10 * n, 10 * n + 5)) for n in range(4)]
    assert len({thread for _, thread in calls}) == 1
    assert all(calls[start] == calls[start + 1] == calls[start + 2] for start in range(0, 12, 3))


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_configure_torch_restores_the_cuda_flags(allow_tf32, request):
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    matmul.allow_tf32 = allow_tf32
    with cudnn.flags(enabled=True, benchmark=True, allow_tf32=allow_tf32):
        with configure_torch(torch.device("cuda")):
            assert cudnn.conv.fp32_precision == matmul.fp32_precision == "ieee"
            assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
        assert cudnn.allow_tf32 == matmul.allow_tf32 == allow_tf32
        assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def test_prefetcher_loads_the_next_item_in_advance():
    loaded_indices = []
    second_item_loaded = threading.Event()

    def load_item(index):
        loaded_indices.append(index)
        if index == 1:
            second_item_loaded.set()
        return -index

    prefetcher = Prefetcher(ahead=True)
    assert prefetcher.get(load_item, 0) == 0
    assert second_item_loaded.wait(10)
    assert [prefetcher.get(load_item, index) for index in (1, 1, 7)] == [-1, -1, -7]
    assert loaded_indices[:4] == [0, 1, 2, 7]
