"""Box deltas `[dx, dy, dw, dh]`: the center's shift relative to the box size, and the log size ratio."""

import math
from dataclasses import dataclass

import numpy as np

# Clamps `dw` and `dh` so that `exp` cannot overflow. A box of 16 px can still grow to 1,000 px.
MAX_LOG_SCALE = math.log(1000 / 16)


def encode_boxes(proposals: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the `(..., 4)` deltas from `proposals` to `targets`: `[x1, y1, x2, y2]` of positive area."""
    center, size = _get_center_and_size(proposals)
    target_center, target_size = _get_center_and_size(targets)
    return np.concatenate([(target_center - center) / size, np.log(target_size / size)], axis=-1)


def decode_boxes(proposals: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Apply `(..., 4)` deltas to `proposals`, and return float32 boxes. Leading dimensions broadcast."""
    boxes = np.empty(np.broadcast_shapes(proposals.shape, deltas.shape), np.float32)
    center, size = _get_center_and_size(proposals)
    for axis in (0, 1):
        new_center = center[..., axis] + deltas[..., axis] * size[..., axis]
        half_size = size[..., axis] / 2 * np.exp(np.minimum(deltas[..., axis + 2], MAX_LOG_SCALE))
        boxes[..., axis] = new_center - half_size
        boxes[..., axis + 2] = new_center + half_size
    return boxes


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and regression targets, which are the deltas times `weights`."""

    weights: tuple[float, float, float, float]

    def encode(self, proposals: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the weighted `encode_boxes`."""
        return encode_boxes(proposals, targets) * np.array(self.weights, np.float32)

    def decode(self, proposals: np.ndarray, weighted_deltas: np.ndarray) -> np.ndarray:
        """Invert `encode`."""
        return decode_boxes(proposals, self.remove_weights(weighted_deltas))

    def remove_weights(self, weighted_deltas: np.ndarray) -> np.ndarray:
        """Return the plain deltas of `(..., 4)` weighted ones."""
        return weighted_deltas / np.array(self.weights, np.float32)


def _get_center_and_size(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
