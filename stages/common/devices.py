"""PyTorch devices, thread limits and numeric flags.

The device `cpu:0` is the CPU, but takes the GPU code path, so that path can be tested without a GPU.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import share_context

CPU = torch.device("cpu")

_thread_state = threading.local()


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, such as "cpu" or "cuda:1". Raises `RcnnError` if it is unavailable."""
    device = torch.device(name)
    if device.type != "cpu" and not getattr(torch, device.type).is_available():
        raise RcnnError(f"PyTorch finds no {device.type} device here. Use --device cpu.")
    return device


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` takes the GPU code path."""
    return device != CPU


@contextmanager
def configure_torch(device: torch.device, *, jobs: int = 1) -> Iterator[None]:
    """Scope a computation: `jobs` CPU threads and, on CUDA, true float32 and deterministic convolutions.

    With one thread, the order of summation is independent of the machine's core count.
    """
    with limit_torch_threads(jobs), _apply_cuda_flags() if device.type == "cuda" else nullcontext():
        yield


@share_context
@contextmanager
def _apply_cuda_flags() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    # Unlike `allow_tf32`, `fp32_precision` is readable whichever of the two the application has set.
    flags = (
        (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
    )
    with ExitStack() as stack:
        for backend, name, value in flags:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Let PyTorch use `count` threads for the calling thread's operations."""
    outer_count = getattr(_thread_state, "count", None)
    with _get_default_thread_count() as default_count:
        torch.get_num_threads()  # A thread's first use of PyTorch would overwrite an earlier limit.
        torch.set_num_threads(count)
        _thread_state.count = count
        try:
            yield
        finally:
            _thread_state.count = outer_count
            torch.set_num_threads(outer_count or default_count)


@share_context
def _get_default_thread_count() -> AbstractContextManager[int]:
    """Read PyTorch's process-wide thread count, before any `limit_torch_threads` changes it.

    `set_num_threads` sets both the calling thread's count and the count that new threads inherit. So only
    a new thread reports the latter: an existing one may have inherited a temporary limit.
    """
    with ThreadPoolExecutor(1) as executor:
        return nullcontext(executor.submit(torch.get_num_threads).result())


def as_tensor(array: np.ndarray | Tensor, device: torch.device = CPU) -> Tensor:
    """Return `array` on `device`, for reading only: on the CPU it shares memory, which may be read-only."""
    if isinstance(array, Tensor):
        return array.to(device)
    array = np.ascontiguousarray(array)
    # `from_numpy` warns about a read-only array.
    tensor = torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
    # CUDA stages pageable memory before it returns, so the caller may reuse `array` immediately.
    return tensor.to(device, non_blocking=device.type == "cuda")


def as_array(tensor: Tensor) -> np.ndarray:
    """Return the values of `tensor`. The array shares memory with a CPU tensor."""
    return tensor.numpy(force=True)
