"""Named arrays to and from HDF5."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np


def encode_hdf5(arrays: Mapping[str, np.ndarray | Mapping[str, np.ndarray]], **attributes: Any) -> bytes:
    """Return an HDF5 file with a dataset per array, a group per nested mapping, and JSON attributes.

    It is built in memory: HDF5 does not recover from a full disk, and the store names a file by its content.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for name, value in arrays.items():
            if isinstance(value, Mapping):
                file.update({f"{name}/{key}": array for key, array in value.items()})
            else:
                file[name] = value
        file.attrs.update({name: json.dumps(value) for name, value in attributes.items()})
    return buffer.getvalue()


@contextmanager
def open_hdf5(path: str) -> Iterator[h5py.File]:
    """Open an artifact without a lock: it never changes, and shared file systems often cannot lock.

    Given a path, HDF5 refuses a file that this process already has open with other locking flags.
    """
    with open(path, "rb") as stream, h5py.File(stream, "r") as file:
        yield file


def read_arrays(path: str, group: str = "/") -> dict[str, np.ndarray]:
    """Return the datasets directly in `group`. An empty group is not stored, and reads as empty."""
    with open_hdf5(path) as file:
        items = file.get(group, {}).items()
        return {name: item[()] for name, item in items if isinstance(item, h5py.Dataset)}


def read_boxes(path: str) -> np.ndarray:
    """Return the float32 `(n, 4)` dataset `boxes`."""
    with open_hdf5(path) as file:
        return file["boxes"][()]


def read_attribute(path: str, name: str) -> Any:
    """Return the value of a JSON attribute."""
    with open_hdf5(path) as file:
        return json.loads(file.attrs[name])
