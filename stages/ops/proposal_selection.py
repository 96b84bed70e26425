"""The steps that all variants of selective search share: resizing, ranking and filtering."""

from collections.abc import Sequence

import cv2
import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import ProposalSettings


def resize_for_search(image: np.ndarray, *, max_size: int) -> np.ndarray:
    """Validate an RGB uint8 `(H, W, 3)` image, and downscale it to a long side of at most `max_size`."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise RcnnError(
            f"Proposals need a uint8 RGB image of shape (height, width, 3), got {image.dtype} {image.shape}."
        )
    height, width = image.shape[:2]
    factor = max_size / max(height, width)
    if factor >= 1:
        return image
    size = max(1, round(width * factor)), max(1, round(height * factor))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def rank_boxes(hierarchies: Sequence[np.ndarray], *, seed: int) -> np.ndarray:
    """Return the boxes of all `(n, 4)` hierarchies, each in merge order, as one array in descending rank.

    Boxes are sorted by their position from the top of their hierarchy times a uniform random number. Late
    merges tend to come first, and the randomness keeps large boxes from displacing all small ones.
    """
    positions = np.concatenate([np.arange(len(boxes), 0, -1) for boxes in hierarchies])
    keys = positions * np.random.default_rng(seed).random(len(positions))
    return np.concatenate(hierarchies)[np.argsort(keys, kind="stable")]


def select_proposals(
    boxes: np.ndarray, search_image: np.ndarray, image: np.ndarray, settings: ProposalSettings
) -> np.ndarray:
    """Convert ranked integer `(n, 4)` boxes in `search_image` to float32 proposals in `image`.

    The whole image comes first. Boxes below `min_side`, duplicates and boxes beyond `limit` are removed.
    """
    height, width = search_image.shape[:2]
    boxes = np.vstack([[0, 0, width, height], boxes])
    # In an image that is thinner than `min_side`, a box that spans it is large enough.
    min_sides = np.minimum(settings.min_side, [width, height])
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= min_sides).all(axis=1)]
    # A duplicate keeps its best rank, which favors boxes that occur in several hierarchies.
    keys = np.ravel_multi_index(tuple(boxes.T), boxes.max(axis=0) + 1)
    _, first_indices = np.unique(keys, return_index=True)
    boxes = boxes[np.sort(first_indices)[: settings.limit]]
    return (boxes * np.tile(image.shape[1::-1], 2) / np.tile([width, height], 2)).astype(np.float32)
