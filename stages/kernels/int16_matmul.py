"""Matrix products in int16, which has twice the throughput of float32 on an x86 CPU with AVX2.

Every row of both matrices is scaled to a fixed norm and rounded. By the Cauchy-Schwarz inequality no sum
can then overflow, and the error is about that of float16. Other CPUs multiply in float32.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rcnn.stages.kernels import simd
from rcnn.stages.kernels.jit import kernel
from rcnn.stages.kernels.row_quantization import quantize_rows
from rcnn.stages.kernels.simd import BLOCK_COLUMNS, BLOCK_ROWS, CPU_FEATURES

USE_INT16 = "+avx2" in CPU_FEATURES
_LANES = BLOCK_COLUMNS // 2
# This many rows stay in the CPU cache while they are multiplied by all panels.
_ROWS_PER_PASS = 16 * BLOCK_ROWS


class Int16Linear:
    """Computes float32 `rows @ weight.T + bias`. The `(outputs, inputs)` weight is quantized once."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None = None) -> None:
        self._bias = np.zeros(len(weight), np.float32) if bias is None else bias
        if USE_INT16:
            pairs, self._scales = _quantize_to_pairs(np.ascontiguousarray(weight), BLOCK_COLUMNS)
            self._weight = pairs.reshape(-1, BLOCK_COLUMNS, pairs.shape[1]).mT.copy()
        else:
            self._weight = weight

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if not USE_INT16:
            return rows @ self._weight.T + self._bias
        result = np.empty((len(rows), len(self._bias)), np.float32)
        _multiply_quantized(
            *_quantize_to_pairs(rows, BLOCK_ROWS), self._weight, self._scales, self._bias, result
        )
        return result


def _quantize_to_pairs(rows: np.ndarray, count_multiple: int) -> tuple[np.ndarray, np.ndarray]:
    codes, scales = quantize_rows(rows, count_multiple, 2)
    return codes.view(np.int32), scales


@kernel(fastmath=True)
def _multiply_quantized(
    codes: np.ndarray,
    row_scales: np.ndarray,
    panels: np.ndarray,
    column_scales: np.ndarray,
    bias: np.ndarray,
    result: np.ndarray,
) -> None:
    count, width = result.shape
    pair_count = codes.shape[1]
    sums = np.empty((_ROWS_PER_PASS, len(panels) * BLOCK_COLUMNS), np.int32)
    for start in range(0, count, _ROWS_PER_PASS):
        height = min(_ROWS_PER_PASS, count - start)
        for panel in range(len(panels)):
            for row in range(0, height, BLOCK_ROWS):
                _multiply_block(
                    codes, (start + row) * pair_count,
                    panels, panel * pair_count * BLOCK_COLUMNS, pair_count,
                    sums, row * sums.shape[1] + panel * BLOCK_COLUMNS, sums.shape[1],
                )  # fmt: skip
        for row in range(height):
            result_row = result[start + row]
            row_sums = sums[row]
            scale = row_scales[start + row]
            for i in range(width):
                result_row[i] = np.float32(row_sums[i]) * scale * column_scales[i] + bias[i]


@intrinsic
def _multiply_block(_, rows, rows_start, panel, panel_start, pair_count, sums, sums_start, stride):  # type: ignore[no-untyped-def]
    """Multiply `BLOCK_ROWS` rows by a panel in registers. Offsets count int32s, and are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, rows_start, panel, panel_start, pair_count, sums, sums_start, stride = arguments
        rows = simd.get_address(context, builder, signature.args[0], rows, rows_start)
        panel = simd.get_address(context, builder, signature.args[2], panel, panel_start)
        sums = simd.get_address(context, builder, signature.args[5], sums, sums_start)
        index = pair_count.type
        row_indices = list(map(index, range(BLOCK_ROWS)))
        left_rows = simd.get_row_addresses(builder, rows, pair_count, row_indices)
        sum_rows = simd.get_row_addresses(builder, sums, stride, row_indices)
        zeros = ir.VectorType(ir.IntType(32), _LANES)(None)
        registers = [(row, half) for row in range(BLOCK_ROWS) for half in (0, 1)]
        totals = {register: cgutils.alloca_once_value(builder, zeros) for register in registers}
        with cgutils.for_range(builder, pair_count) as loop:
            panel_row = builder.gep(panel, [builder.mul(loop.index, index(BLOCK_COLUMNS))])
            halves = [simd.load_vector(builder, panel_row, index(half * _LANES), _LANES) for half in (0, 1)]
            for (row, half), total in totals.items():
                pair = simd.broadcast_element(builder, left_rows[row], loop.index, _LANES)
                products = _multiply_pairs(builder, pair, halves[half])
                builder.store(builder.add(builder.load(total), products), total)
        for (row, half), total in totals.items():
            simd.store_vector(builder, builder.load(total), sum_rows[row], index(half * _LANES))

    return types.void(rows, types.intp, panel, types.intp, types.intp, sums, types.intp, types.intp), generate


def _multiply_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Emit the dot product of two int16 pairs per lane, which LLVM lowers to one `pmaddwd`."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * _LANES) for bits in (16, 32))
    factors = [builder.sext(builder.bitcast(factor, narrow), wide) for factor in (first, second)]
    products = builder.mul(*factors)
    even, odd = (first.type(list(range(start, 2 * _LANES, 2))) for start in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, lanes) for lanes in (even, odd)))
