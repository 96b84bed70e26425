"""Storage for the SVMs' training examples. A region is stored once, however many SVMs use it.

Features are quantized to 16 bits. That halves the memory and the solver's memory traffic, and changes a
margin by about 0.0001.
"""

from typing import NamedTuple

import numpy as np

from rcnn.stages.common.structures import LabeledRegions
from rcnn.stages.kernels.row_quantization import quantize_rows


class FeatureRows(NamedTuple):
    """The features `codes * scales[:, None]` of `n` regions, and the regions' origin."""

    codes: np.ndarray  # int16 (n, d)
    scales: np.ndarray  # float32 (n,)
    image_indices: np.ndarray  # (n,)
    region_indices: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4)


def read_examples(image: LabeledRegions, index: int, regions: np.ndarray, *, scale: float) -> FeatureRows:
    """Read the `(n,)` indices `regions` of the image at `index`, with features multiplied by `scale`."""
    codes, scales = quantize_rows(np.ascontiguousarray(image.features.read_rows(regions), np.float32))
    image_indices = np.full(len(regions), index)
    return FeatureRows(codes, scales * np.float32(scale), image_indices, regions, image.boxes[regions])


class FeaturePool:
    """`capacity` reference-counted slots for rows with the widths and dtypes of `template`.

    The lowest free slots are filled first, so the operating system commits memory only as it is needed.
    """

    def __init__(self, capacity: int, template: FeatureRows) -> None:
        self.rows = FeatureRows(*(np.empty((capacity, *field.shape[1:]), field.dtype) for field in template))
        self._reference_counts = np.zeros(capacity, np.int32)

    def add(self, rows: FeatureRows, *, reference_counts: np.ndarray | int) -> np.ndarray:
        """Store `n` rows, and return their `(n,)` slots."""
        slots = np.flatnonzero(self._reference_counts == 0)[: len(rows.scales)].copy()
        for destination, source in zip(self.rows, rows, strict=True):
            destination[slots] = source
        self._reference_counts[slots] = reference_counts
        return slots

    def release(self, slots: np.ndarray) -> None:
        """Drop one reference to each of the distinct `slots`. A slot without references is free."""
        self._reference_counts[slots] -= 1
