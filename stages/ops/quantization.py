"""8-bit quantization of features, with one scale per row: a region, or a position of a feature map."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np

# The code of a row's maximum. Six bits compress better than eight.
MAX_CODE = 63
# Signed features barely compress, so they use the full int8 range.
MAX_SIGNED_CODE = 127
# Rows that are dequantized at a time: few enough to stay in the CPU cache.
_BLOCK_ROWS = 128


@dataclass(frozen=True)
class QuantizedFeatures:
    """`RegionFeatures` with the values `codes * scale[:, None]`. With float32 storage, `scale` is 1."""

    codes: np.ndarray
    scale: np.ndarray

    def __len__(self) -> int:
        return len(self.scale)

    def read_rows(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return the float32 `(len(indices), d)` features."""
        return self.codes[indices] * self.scale[indices][:, None]

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return the float32 `(n, k)` dot products with `(k, d)` weights."""
        scores = np.empty((len(self), len(weights)), np.float32)
        for start in range(0, len(self), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            scores[block] = self.codes[block].astype(np.float32, copy=False) @ weights.T
        return scores * self.scale[:, None]


def quantize(values: np.ndarray, storage: str, *, signed: bool = False) -> QuantizedFeatures:
    """Quantize float32 `(n, d)` values, with an error of at most half a row's scale.

    `storage` is "uint8" or "float32". Without `signed`, the values must be non-negative.
    """
    return QuantizedFeatures(*compute_codes(values, storage, signed=signed))


def compute_codes(values: Any, storage: str, *, signed: bool, namespace: ModuleType = np) -> tuple[Any, Any]:
    """Return the codes and scales of `quantize`, for an array of `namespace`: numpy or torch."""
    if storage == "float32":
        return values, namespace.ones_like(values[:, 0])
    maxima = namespace.amax(abs(values) if signed else values, 1)
    scale = maxima.clip(min=1e-30) / (MAX_SIGNED_CODE if signed else MAX_CODE)
    codes = namespace.round(values / scale[:, None])
    return namespace.asarray(codes, dtype=namespace.int8 if signed else namespace.uint8), scale


def quantize_batches(
    batches: Iterable[np.ndarray], feature_count: int, storage: str, *, signed: bool = False
) -> QuantizedFeatures:
    """Quantize and concatenate zero or more `(n, feature_count)` batches, one at a time to bound memory."""
    empty_batch = np.empty((0, feature_count), np.float32)
    parts = map(partial(compute_codes, storage=storage, signed=signed), chain([empty_batch], batches))
    return QuantizedFeatures(*map(np.concatenate, zip(*parts, strict=True)))
