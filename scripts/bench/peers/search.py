"""OpenCV contrib's selective search in its fast mode, with the default parameters."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:  # The detect script imports this module, and its time must not include importing rcnn.
    from scripts.bench.workload import Workload


def compute_opencv_proposals(image: np.ndarray) -> np.ndarray:
    """Return float32 `(n, 4)` boxes `[x1, y1, x2, y2]` in a uint8 RGB image, in OpenCV's order."""
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    boxes = search.process().astype(np.float32)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def setup_opencv(workload: "Workload") -> Callable[[], list[np.ndarray]]:
    cv2.setNumThreads(1)
    images = workload.load_images()
    compute_opencv_proposals(images[0][:64, :64])
    return lambda: list(map(compute_opencv_proposals, images))
