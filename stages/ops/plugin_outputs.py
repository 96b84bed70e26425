"""Validation of what proposal and NMS plugins return."""

from typing import Any

import numpy as np

from rcnn.stages.common.component import Component


def parse_proposals(result: Any, plugin: Component) -> np.ndarray:
    """Return a proposals plugin's result as float32 `(n, 4)` boxes."""
    boxes = _parse_array(result, "boxes", plugin).astype(np.float32)
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise plugin.create_error(f"must return boxes of shape (n, 4), but returned {boxes.shape}")
    if (is_inverted := (boxes[:, 2:] < boxes[:, :2]).any(axis=1)).any():
        raise plugin.create_error(
            f"returned the box {boxes[is_inverted][0].tolist()}. Boxes must be [x1, y1, x2, y2] in pixels"
        )
    return boxes


def parse_nms_result(result: Any, box_count: int, plugin: Component) -> tuple[np.ndarray, np.ndarray]:
    """Return an NMS plugin's int64 `(k,)` indices and float64 `(k,)` scores, by descending score."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise plugin.create_error(f"must return the tuple (indices, scores), not {type(result).__name__}")
    indices = _parse_array(result[0], "indices", plugin)
    scores = _parse_array(result[1], "scores", plugin).astype(np.float64)
    if indices.ndim != 1 or scores.shape != indices.shape:
        raise plugin.create_error(
            f"must return indices and scores of one shape (k,), not {indices.shape} and {scores.shape}"
        )
    is_integer = np.issubdtype(indices.dtype, np.integer) or not indices.size
    if (
        not is_integer
        or (indices < 0).any()
        or (indices >= box_count).any()
        or len(set(indices)) < len(indices)
    ):
        raise plugin.create_error(f"must return distinct integer indices from 0 to {box_count - 1}")
    if (scores < 0).any() or (scores > 1).any():
        raise plugin.create_error(
            f"must return scores in [0, 1], but they span {scores.min()} to {scores.max()}"
        )
    order = np.argsort(-scores, kind="stable")
    return indices[order].astype(np.int64), scores[order]


def _parse_array(value: Any, name: str, plugin: Component) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise plugin.create_error(f"returned {name} that are not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise plugin.create_error(f"must return {name} as an array of numbers, not {type(value).__name__}")
    if not (np.abs(array.astype(np.float64)) <= np.finfo(np.float32).max).all():
        raise plugin.create_error(f"returned {name} with NaN or infinite values")
    return array
