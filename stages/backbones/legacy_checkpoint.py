"""Reading a state dict in the format of `torch.save` before PyTorch 1.6.

`torch.load` reads that format only with `weights_only=False`, which lets the file execute code. The format
is five pickles (magic number, version, system information, state dict, storage keys), and then each storage
as an int64 element count and little-endian data.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy as np

from rcnn.stages.backbones.layers import Weights

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class _TensorUnpickler(pickle.Unpickler):
    """Unpickles a tensor as `((storage_key, storage_offset), offset, shape, strides)`. Imports nothing."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return name
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", "Size":
                return tuple
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict.")

    def persistent_load(self, persistent_id: Any) -> tuple[str, int]:
        _, storage_type, storage_key, _, _, view = persistent_id
        self.storage_types[storage_key] = storage_type
        return storage_key, view[1] if view else 0


def read_legacy_checkpoint(file: BinaryIO) -> Weights:
    """Return the arrays by key, floats as float32. Raises an arbitrary exception for any other content."""
    magic_number, _, _ = (_TensorUnpickler(file).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("The magic number is not that of torch.save.")
    unpickler = _TensorUnpickler(file)
    tensors = unpickler.load()
    storage_keys = _TensorUnpickler(file).load()
    storages = {key: _read_storage(file, unpickler.storage_types[key]) for key in storage_keys}
    arrays = {}
    for key, ((storage_key, storage_offset), offset, shape, strides) in tensors.items():
        storage = storages[storage_key][storage_offset + offset :]
        byte_strides = [stride * storage.itemsize for stride in strides]
        # Unlike `as_strided`, the constructor checks the shape and strides against the buffer's length.
        arrays[str(key)] = np.ndarray(shape, storage.dtype, storage, strides=byte_strides).copy()
    return arrays


def _read_storage(file: BinaryIO, storage_type: str) -> np.ndarray:
    dtype = np.dtype(_STORAGE_DTYPES[storage_type])
    element_count = int.from_bytes(file.read(8), "little")
    storage = np.frombuffer(file.read(element_count * dtype.itemsize), dtype, element_count)
    if storage_type == "BFloat16Storage":  # The upper half of a float32.
        return (storage.astype(np.uint32) << 16).view(np.float32)
    return storage.astype(np.float32, copy=False) if dtype.kind == "f" else storage
