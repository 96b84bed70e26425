"""The two innermost loops of Winograd convolution, in LLVM's vector types.

numba vectorizes neither well. LLVM lowers these to the CPU's instruction set: AVX, NEON or plain SSE.
Both take float32 arrays with offsets and strides counted in elements, and check no bounds.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

# Lengths that `compile_matrix_products` iterates over are multiples of this.
LANES = 8
# `multiply_block` keeps a block of this size in 12 vector registers (24 with NEON).
BLOCK_ROWS = 6
CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
BLOCK_COLUMNS = 32 if "+avx512f" in CPU_FEATURES else 16

_INT32 = ir.IntType(32)
_FUSED = ("contract",)


def get_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit the address of the element at `offset` in a numba array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def get_row_addresses(builder: Any, address: Any, stride: Any, row_indices: Iterable[Any]) -> list[Any]:
    """Emit the addresses of rows that are `stride` elements apart."""
    return [builder.gep(address, [builder.mul(i, stride)]) for i in row_indices]


def load_vector(builder: Any, address: Any, offset: Any, lanes: int) -> Any:
    """Emit a load of `lanes` elements from `address + offset`."""
    pointer_type = ir.VectorType(address.type.pointee, lanes).as_pointer()
    return builder.load(builder.bitcast(builder.gep(address, [offset]), pointer_type), align=4)


def store_vector(builder: Any, vector: Any, address: Any, offset: Any) -> None:
    """Emit a store of `vector` to `address + offset`."""
    builder.store(vector, builder.bitcast(builder.gep(address, [offset]), vector.type.as_pointer()), align=4)


def broadcast_element(builder: Any, address: Any, offset: Any, lanes: int) -> Any:
    """Emit a load of the element at `address + offset` into all of `lanes`."""
    scalar = builder.load(builder.gep(address, [offset]))
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, lanes)(None))


def _add_product(builder: Any, total: Any, first: Any, second: Any) -> Any:
    product = builder.fmul(first, second, flags=_FUSED)
    return product if total is None else builder.fadd(total, product, flags=_FUSED)


def compile_matrix_products(matrices: Sequence[np.ndarray]) -> Any:
    """Return an intrinsic that computes `target = matrices[matrix_index] @ source`.

    Rows have `length` values and are `stride` apart. The matrices are constants, so zeros cost nothing.
    """

    @intrinsic
    def apply_matrix(_, matrix_index, source, start, stride, target, target_start, target_stride, length):  # type: ignore[no-untyped-def]
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            matrix_index, source, start, stride, target, target_start, target_stride, length = arguments
            source = get_address(context, builder, signature.args[1], source, start)
            target = get_address(context, builder, signature.args[4], target, target_start)
            index = length.type
            exit_block = builder.append_basic_block()
            cases = builder.switch(matrix_index, exit_block)
            for i, matrix in enumerate(matrices):
                case = builder.append_basic_block()
                cases.add_case(index(i), case)
                builder.position_at_end(case)
                rows, columns = (map(index, range(size)) for size in matrix.shape)
                sources = get_row_addresses(builder, source, stride, columns)
                targets = get_row_addresses(builder, target, target_stride, rows)
                with cgutils.for_range_slice(builder, index(0), length, index(LANES)) as (offset, _):
                    inputs = [load_vector(builder, row, offset, LANES) for row in sources]
                    for row, output in zip(targets, _multiply_vectors(builder, matrix, inputs), strict=True):
                        store_vector(builder, output, row, offset)
                builder.branch(exit_block)
            builder.position_at_end(exit_block)

        n = types.intp
        return types.void(n, source, n, n, target, n, n, n), generate

    return apply_matrix


def _multiply_vectors(builder: Any, matrix: np.ndarray, inputs: list[Any]) -> list[Any]:
    """Sum even and odd columns separately, so that the rows of the points p and -p share both sums."""
    vector = inputs[0].type
    sums: dict[tuple[Any, ...], Any] = {}
    outputs = []
    for row in matrix.tolist():
        total = vector([-0.0] * vector.count)
        for parity in (0, 1):
            terms = [(column, factor) for column, factor in enumerate(row) if factor and column % 2 == parity]
            if not terms:
                continue
            sign = 1 if terms[0][1] > 0 else -1
            key = tuple((column, sign * factor) for column, factor in terms)
            if key not in sums:
                for column, factor in key:
                    factors = vector([factor] * vector.count)
                    sums[key] = _add_product(builder, sums.get(key), inputs[column], factors)
            total = (builder.fadd if sign > 0 else builder.fsub)(total, sums[key])
        outputs.append(total)
    return outputs


@intrinsic
def multiply_block(  # type: ignore[no-untyped-def]
    _, left, start, stride, panel, panel_start, out, out_start, out_stride, row_count, depth, prefetch_start
):
    """Multiply up to `BLOCK_ROWS` rows of `left` by a contiguous `(depth, BLOCK_COLUMNS)` panel, into `out`.

    Meanwhile, prefetch a quarter of a panel from the offset `prefetch_start`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, start, stride, panel, panel_start, out, out_start, out_stride = arguments[:8]
        row_count, depth, prefetch_start = arguments[8:]
        left = get_address(context, builder, signature.args[0], left, start)
        prefetch_start = get_address(context, builder, signature.args[3], panel, prefetch_start)
        panel = get_address(context, builder, signature.args[3], panel, panel_start)
        out = get_address(context, builder, signature.args[5], out, out_start)
        index = depth.type
        vector = ir.VectorType(out.type.pointee, BLOCK_COLUMNS)
        prefetch_type = ir.FunctionType(ir.VoidType(), [prefetch_start.type, _INT32, _INT32, _INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, prefetch_type, "llvm.prefetch.p0")
        # A partial block substitutes its first row for the missing ones.
        row_indices = [
            builder.select(builder.icmp_signed("<", index(n), row_count), index(n), index(0))
            for n in range(BLOCK_ROWS)
        ]
        left_rows = get_row_addresses(builder, left, stride, row_indices)
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in row_indices]
        with cgutils.for_range_slice(builder, index(0), depth, index(4)) as (k_start, _):
            prefetch_address = builder.gep(prefetch_start, [builder.mul(k_start, index(BLOCK_COLUMNS // 4))])
            builder.call(prefetch, [prefetch_address, _INT32(0), _INT32(2), _INT32(1)])
            for unrolled in range(4):
                k = builder.add(k_start, index(unrolled))
                right = load_vector(builder, panel, builder.mul(k, index(BLOCK_COLUMNS)), BLOCK_COLUMNS)
                for row, total in zip(left_rows, totals, strict=True):
                    value = broadcast_element(builder, row, k, BLOCK_COLUMNS)
                    builder.store(_add_product(builder, builder.load(total), value, right), total)
        for row, total in zip(get_row_addresses(builder, out, out_stride, row_indices), totals, strict=True):
            store_vector(builder, builder.load(total), row, index(0))

    n = types.intp
    return types.void(left, n, n, panel, n, out, n, n, n, n, n), generate
