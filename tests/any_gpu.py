"""The devices of the GPU tests. `cpu:0` takes the GPU code path on any machine."""

import pytest
import torch

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
on_any_gpu = pytest.mark.parametrize("device", ["cpu:0", CUDA])


def limit_batch_size(method, max_batch_size):
    """Wrap `method` to run out of memory when its first argument has more than `max_batch_size` rows."""

    def limited_method(self, batch, *arguments):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError("simulated")
        return method(self, batch, *arguments)

    return limited_method
