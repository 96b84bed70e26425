"""16-bit quantization of the SVMs' training features, and of the factors of int16 matrix products."""

import numpy as np

from rcnn.stages.kernels.jit import kernel

# The L2 norm of every row of codes. No code overflows int16, and no dot product of two rows int32.
CODE_NORM = 32000


@kernel(fastmath=True)
def quantize_rows(
    values: np.ndarray, count_multiple: int = 1, width_multiple: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return int16 codes and float32 `(n,)` scales whose product approximates float32 `(n, d)` `values`.

    The shape of the codes is padded with zeros to multiples of `(count_multiple, width_multiple)`.
    """
    count, width = values.shape
    codes = np.empty((count + -count % count_multiple, width + -width % width_multiple), np.int16)
    codes[count:] = 0
    codes[:, width:] = 0
    scales = np.empty(count, np.float32)
    for row in range(count):
        row_values = values[row]
        row_codes = codes[row]
        squared_norm = np.float32(1e-30)
        for column in range(width):
            squared_norm += row_values[column] * row_values[column]
        scales[row] = np.sqrt(squared_norm) / CODE_NORM
        inverse_scale = np.float32(1) / scales[row]
        for column in range(width):
            row_codes[column] = np.int32(np.rint(row_values[column] * inverse_scale))
    return codes, scales
