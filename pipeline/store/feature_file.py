"""One image's region features in HDF5.

The chunks are standard gzip, so plain h5py reads them. Here they are compressed by zlib and decompressed by
ISA-L, which is faster than h5py and, unlike it, releases the GIL.
"""

import io
import zlib
from functools import cached_property

import h5py
import numpy as np
from isal import isal_zlib

from rcnn.stages.ops.quantization import QuantizedFeatures
from rcnn.store.hdf5 import open_hdf5

# Chunks are small, because fine-tuning and regression read a few scattered rows.
VALUES_PER_CHUNK = 40_000


def encode_feature_file(layer: str, boxes: np.ndarray, features: QuantizedFeatures) -> bytes:
    """Return an HDF5 file with `(n, 4)` `boxes`, `(n,)` `scale`, and the `(n, d)` codes named `layer`."""
    codes = features.codes
    row_count, width = codes.shape
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file["boxes"] = boxes
        file["scale"] = features.scale
        if row_count == 0:
            file[layer] = codes
        else:
            chunk_rows = min(row_count, max(1, VALUES_PER_CHUNK // width))
            dataset = file.create_dataset(
                layer, codes.shape, codes.dtype, chunks=(chunk_rows, width), compression="gzip"
            )
            for start in range(0, row_count, chunk_rows):
                # HDF5 stores the last chunk at full size too.
                chunk = codes[start : start + chunk_rows].tobytes().ljust(chunk_rows * codes[0].nbytes, b"\0")
                dataset.id.write_direct_chunk((start, 0), _compress(chunk))
    return buffer.getvalue()


def _compress(chunk: bytes) -> bytes:
    # Features rarely repeat, so Huffman coding alone compresses them better than a search for matches.
    compressor = zlib.compressobj(1, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    return compressor.compress(chunk) + compressor.flush()


class StoredFeatures:
    """`RegionFeatures` that are read on demand: a few rows cheaply, or all of them once."""

    def __init__(self, path: str, layer: str) -> None:
        self._path = path
        self._layer = layer

    @cached_property
    def quantized(self) -> QuantizedFeatures:
        """All rows."""
        return self._read(None)

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        if "quantized" in vars(self):
            return self.quantized.read_rows(indices)
        return self._read(np.asarray(indices, dtype=np.intp)).read_rows(slice(None))

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        return self.quantized.compute_scores(weights)

    def _read(self, indices: np.ndarray | None) -> QuantizedFeatures:
        with open_hdf5(self._path) as file:
            scale = file["scale"][()]
            dataset = file[self._layer]
            width = dataset.shape[1]
            chunk_rows = dataset.chunks[0] if dataset.chunks else 1
            row_indices = np.arange(len(scale)) if indices is None else indices
            chunk_indices, chunk_positions = np.unique(row_indices // chunk_rows, return_inverse=True)
            chunks = [
                dataset.id.read_direct_chunk((index * chunk_rows, 0))[1] for index in chunk_indices.tolist()
            ]
            codes = np.empty((len(chunks), chunk_rows * width), dataset.dtype)
        for position, chunk in enumerate(chunks):
            codes[position] = np.frombuffer(isal_zlib.decompress(chunk, bufsize=codes[0].nbytes), codes.dtype)
        selection = (
            slice(len(scale)) if indices is None else chunk_positions * chunk_rows + indices % chunk_rows
        )
        return QuantizedFeatures(codes.reshape(-1, width)[selection], scale[row_indices])
