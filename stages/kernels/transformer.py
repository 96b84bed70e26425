"""Attention, GELU and layer normalization of float32 tokens on the CPU. The reference is timm."""

import math

import numpy as np

from rcnn.stages.kernels.int16_matmul import Int16Linear
from rcnn.stages.kernels.jit import kernel

_LAYER_NORM_EPSILON = 1e-6
# The attention scores of this many queries stay in the CPU cache.
_QUERY_BATCH_SIZE = 168


def compute_attention(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the `(queries, heads * d)` scaled dot-product attention of `(heads, tokens, d)` arrays."""
    head_count, query_count, head_width = queries.shape
    outputs = np.empty((query_count, head_count, head_width), np.float32)
    for head in range(head_count):
        multiply_by_keys = Int16Linear(keys[head])
        multiply_by_values = Int16Linear(values[head].T)
        for start in range(0, query_count, _QUERY_BATCH_SIZE):
            batch = slice(start, start + _QUERY_BATCH_SIZE)
            scores = multiply_by_keys(queries[head, batch])
            totals = _exponentiate_rows(scores, np.float32(head_width**-0.5))
            np.divide(multiply_by_values(scores), totals, out=outputs[batch, head])
    return outputs.reshape(query_count, -1)


@kernel(fastmath=True, inline="always")
def _exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, with a relative error of 3e-7. Unlike the C library's, it vectorizes."""
    power = max(x * np.float32(math.log2(math.e)), np.float32(-60))
    exponent = np.rint(power)
    remainder = (power - exponent) * np.float32(math.log(2))
    series = np.float32(1 / 120) + remainder * np.float32(1 / 720)
    for term in (np.float32(1 / 24), np.float32(1 / 6), np.float32(1 / 2), np.float32(1), np.float32(1)):
        series = term + remainder * series
    return series * np.int32((np.int32(exponent) + np.int32(127)) << np.int32(23)).view(np.float32)


@kernel(fastmath=True)
def _exponentiate_rows(scores: np.ndarray, scale: np.float32) -> np.ndarray:
    """Replace `scores` by the numerators of `softmax(scores * scale)`, and return the denominators."""
    totals = np.empty((len(scores), 1), np.float32)
    for index in range(len(scores)):
        row = scores[index]
        # Floats sort like their bits once those of negative values are flipped, and integers vectorize.
        bits = row.view(np.int32)
        max_bits = np.int32(-(2**31))
        for i in range(len(row)):
            max_bits = max(max_bits, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
        max_score = np.int32(max_bits ^ ((max_bits >> 31) & 0x7FFFFFFF)).view(np.float32)
        total = np.float32(0)
        for i in range(len(row)):
            row[i] = _exp((row[i] - max_score) * scale)
            total += row[i]
        totals[index] = total
    return totals


@kernel(fastmath=True)
def apply_gelu(tokens: np.ndarray) -> None:
    """Apply GELU to `(n, d)` tokens in place, with the normal CDF of Abramowitz and Stegun, 26.2.17."""
    terms = np.float32(1.781477937), np.float32(-0.356563782), np.float32(0.319381530)
    for index in range(len(tokens)):
        row = tokens[index]
        for i in range(len(row)):
            x = row[i]
            t = np.float32(1) / (np.float32(1) + np.float32(0.2316419) * abs(x))
            series = np.float32(-1.821255978) + t * np.float32(1.330274429)
            for term in terms:
                series = term + t * series
            tail = t * series * _exp(np.float32(-0.5) * x * x) * np.float32(1 / math.sqrt(2 * math.pi))
            row[i] = max(x, np.float32(0)) - abs(x) * tail


@kernel(fastmath=True)
def compute_layer_norm(tokens: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the layer normalization of `(n, d)` tokens, with a `(d,)` weight and bias."""
    outputs = np.empty_like(tokens)
    width = np.float32(tokens.shape[1])
    for index in range(len(tokens)):
        row = tokens[index]
        mean = variance = np.float32(0)
        for i in range(len(row)):
            mean += row[i] / width
        for i in range(len(row)):
            variance += (row[i] - mean) * (row[i] - mean) / width
        inverse_std = np.float32(1) / np.sqrt(variance + np.float32(_LAYER_NORM_EPSILON))
        for i in range(len(row)):
            outputs[index, i] = (row[i] - mean) * inverse_std * weight[i] + bias[i]
    return outputs
