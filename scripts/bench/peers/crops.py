"""The paper's warp with `cv2.resize`. This module does not import rcnn, so neither does the detect script."""

from collections.abc import Iterator

import cv2
import numpy as np

CROP_SIZE = 227
CONTEXT_PADDING = 16
BATCH_SIZE = 128
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]


def resize_crops(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return normalized `(n, 3, CROP_SIZE, CROP_SIZE)` crops with context, and zeros outside `image`."""
    crops = np.zeros((len(boxes), 3, CROP_SIZE, CROP_SIZE), np.float32)
    scales = (CROP_SIZE - 2 * CONTEXT_PADDING) / (boxes[:, 2:] - boxes[:, :2])
    origins = boxes[:, :2] - CONTEXT_PADDING / scales
    starts = np.maximum(np.floor(origins), 0)
    ends = np.minimum(np.ceil(origins + CROP_SIZE / scales), image.shape[1::-1])
    sources = np.hstack([starts, ends])
    destinations = np.clip(np.rint((sources - np.tile(origins, 2)) * np.tile(scales, 2)), 0, CROP_SIZE)
    coordinates = np.hstack([sources, destinations]).astype(int).tolist()
    for crop, (x1, y1, x2, y2, left, top, right, bottom) in zip(crops, coordinates, strict=True):
        pixels = cv2.resize(image[y1:y2, x1:x2], (right - left, bottom - top))
        destination = crop[:, top:bottom, left:right]
        np.multiply(cv2.split(pixels), 1 / (255 * IMAGENET_STD), out=destination)
        destination -= IMAGENET_MEAN / IMAGENET_STD
    return crops


def iterate_crop_batches(image: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `resize_crops` of `BATCH_SIZE` boxes at a time."""
    for start in range(0, len(boxes), BATCH_SIZE):
        yield resize_crops(image, boxes[start : start + BATCH_SIZE])
