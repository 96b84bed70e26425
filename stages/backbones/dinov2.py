"""The `MapNetwork` of DINOv2 on the CPU, without PyTorch, whose import takes longer than several images.

It is timm's vision transformer with int16 matrix products. The tokens are divided into chunks whose number
is independent of `jobs`, so the result is too.
"""

import math
from functools import lru_cache, partial

import numpy as np
from PIL import Image

from rcnn.stages.backbones.layers import Weights, get_layer_arrays
from rcnn.stages.common.threads import thread_map
from rcnn.stages.kernels.int16_matmul import Int16Linear
from rcnn.stages.kernels.transformer import apply_gelu, compute_attention, compute_layer_norm

PATCH_SIZE = 14
HEAD_WIDTH = 64
_MAX_CHUNK_SIZE = 640
_LINEAR_BIASES = ("attn.qkv.bias", "attn.proj.bias", "mlp.fc1.bias", "mlp.fc2.bias")


class Dinov2:
    """`weights` has timm's keys, with or without register tokens."""

    stride = PATCH_SIZE

    def __init__(self, weights: Weights, **_: str) -> None:
        self._weights = weights
        self._depth = sum(key.endswith("attn.qkv.weight") for key in weights)
        names = [key.removesuffix(".bias") for key in weights if key.endswith(_LINEAR_BIASES)]
        self._layers = {name: Int16Linear(*get_layer_arrays(weights, name)) for name in names}
        self._patch_weight = weights["patch_embed.proj.weight"].reshape(-1, 3 * PATCH_SIZE**2)
        if "reg_token" in weights:
            self._prefix_tokens = np.vstack([weights["cls_token"][0], weights["reg_token"][0]])
        else:
            self._prefix_tokens = weights["cls_token"][0] + weights["pos_embed"][0, :1]
        self._get_position_embedding = lru_cache(maxsize=16)(self._resize_position_embedding)

    def compute_feature_map(self, image: np.ndarray, *, jobs: int) -> np.ndarray:
        """See `MapNetwork`."""
        rows, columns = (side // PATCH_SIZE for side in image.shape[:2])
        patches = image.reshape(rows, PATCH_SIZE, columns, PATCH_SIZE, 3).transpose(0, 2, 4, 1, 3)
        patch_tokens = patches.reshape(rows * columns, -1) @ self._patch_weight.T
        patch_tokens += self._get_position_embedding(rows, columns)
        patch_tokens += self._weights["patch_embed.proj.bias"]
        tokens = np.vstack([self._prefix_tokens, patch_tokens])

        chunk_count = 2 * math.ceil(len(tokens) / (2 * _MAX_CHUNK_SIZE))
        chunk_indices = np.array_split(np.arange(len(tokens)), chunk_count)
        chunks = [slice(indices[0], indices[-1] + 1) for indices in chunk_indices]
        # Double buffer: a block reads its queries, keys and values while it writes those of the next block.
        qkv = np.empty((2, 3, tokens.shape[1] // HEAD_WIDTH, len(tokens), HEAD_WIDTH), np.float32)
        for block in range(-1, self._depth):
            list(thread_map(partial(self._run_block, tokens, qkv, block), chunks, jobs))
        return self._normalize(tokens[-len(patch_tokens) :], "norm").reshape(rows, columns, -1)

    def _run_block(self, all_tokens: np.ndarray, qkv: np.ndarray, block: int, chunk: slice) -> None:
        """Apply `block` to a chunk of tokens in place, and write their `qkv` for the next block."""
        tokens = all_tokens[chunk]
        if block >= 0:
            name = f"blocks.{block}"
            queries, keys, values = qkv[block % 2]
            attention = self._layers[f"{name}.attn.proj"](compute_attention(queries[:, chunk], keys, values))
            tokens += attention * self._weights[f"{name}.ls1.gamma"]
            hidden = self._layers[f"{name}.mlp.fc1"](self._normalize(tokens, f"{name}.norm2"))
            apply_gelu(hidden)
            tokens += self._layers[f"{name}.mlp.fc2"](hidden) * self._weights[f"{name}.ls2.gamma"]
        if block + 1 < self._depth:
            name = f"blocks.{block + 1}"
            projected = self._layers[f"{name}.attn.qkv"](self._normalize(tokens, f"{name}.norm1"))
            per_head = projected.reshape(len(tokens), 3, -1, HEAD_WIDTH).transpose(1, 2, 0, 3)
            qkv[(block + 1) % 2, :, :, chunk] = per_head

    def _normalize(self, tokens: np.ndarray, layer: str) -> np.ndarray:
        return compute_layer_norm(tokens, *get_layer_arrays(self._weights, layer))

    def _resize_position_embedding(self, rows: int, columns: int) -> np.ndarray:
        """Return the `(rows * columns, width)` embedding. Pillow's bicubic filter equals timm's."""
        embedding = self._weights["pos_embed"][0]
        size = math.isqrt(len(embedding))
        identity = Image.fromarray(np.eye(size, dtype=np.float32))
        y_weights = np.asarray(identity.resize((size, rows), Image.Resampling.BICUBIC))
        x_weights = np.asarray(identity.resize((size, columns), Image.Resampling.BICUBIC))
        resized = (y_weights @ embedding[-(size**2) :].reshape(size, -1)).reshape(rows, size, -1)
        return (x_weights @ resized).reshape(rows * columns, -1)
