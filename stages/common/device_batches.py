"""Batched computation that adapts to the memory of the device."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rcnn.stages.common.devices import as_array, configure_torch, is_gpu
from rcnn.stages.common.errors import OUT_OF_DEVICE_MEMORY, RcnnError, is_device_out_of_memory
from rcnn.stages.common.threads import thread_map

# Maps a slice of the input rows to those rows of one or more outputs.
BatchFunction = Callable[[slice], Sequence[torch.Tensor]]


class AdaptiveBatchSize:
    """A batch size that is halved whenever the device runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map[Result](self, compute: Callable[[slice], Result], start: int, stop: int) -> Iterator[Result]:
        """Yield `compute` of consecutive slices of `[start, stop)`. An empty range is one empty slice."""
        while True:
            batch = slice(start, min(start + self.size, stop))
            try:
                result = compute(batch)
            except RuntimeError as error:
                if not is_device_out_of_memory(error):
                    raise
                if batch.stop - start <= 1:
                    raise RcnnError(OUT_OF_DEVICE_MEMORY) from None
                self.size = (batch.stop - start) // 2
                continue  # Leaving the handler frees the failed attempt's tensors.
            yield result
            if (start := batch.stop) == stop:
                return


class DeviceBatchRunner:
    """Runs inference in batches. Thread-safe.

    On a GPU, one dedicated thread enqueues the batches of all calls and never synchronizes. Meanwhile the
    calling threads decode the next images, and fetch, compress and write the previous results.
    """

    def __init__(self, device: torch.device, *, batch_size: int, use_float16: bool = False) -> None:
        """`use_float16` enables autocast on a GPU, and has no effect on the CPU."""
        self._device = device
        self._batch_size = AdaptiveBatchSize(batch_size)
        self._use_float16 = use_float16 and is_gpu(device)
        self._gpu_thread = ThreadPoolExecutor(1) if is_gpu(device) else None

    def run(self, compute: BatchFunction, row_count: int, *, jobs: int = 1) -> list[np.ndarray]:
        """Return all `row_count` rows of every output. On the CPU, `jobs` threads share the batches."""
        outputs = self._run(compute, row_count, jobs, self._use_float16)
        float_outputs = (output for output in outputs if output.dtype.kind == "f")
        if self._use_float16 and not all(np.isfinite(output).all() for output in float_outputs):
            return self._run(compute, row_count, jobs, use_float16=False)  # float16 overflows at 65,504.
        return outputs

    def _run(self, compute: BatchFunction, row_count: int, jobs: int, use_float16: bool) -> list[np.ndarray]:
        size = row_count if self._gpu_thread else self._batch_size.size

        def compute_rows(start: int) -> list[torch.Tensor]:
            autocast = torch.autocast(self._device.type, torch.float16, enabled=use_float16)
            with configure_torch(self._device), torch.no_grad(), autocast:
                batches = self._batch_size.map(compute, start, min(start + size, row_count))
                return list(map(torch.cat, zip(*batches, strict=True)))

        if self._gpu_thread:
            return list(map(as_array, self._gpu_thread.submit(compute_rows, 0).result()))
        batches = thread_map(compute_rows, range(0, max(row_count, 1), size), jobs)
        return list(map(np.concatenate, zip(*batches, strict=True)))
