"""`proposals.method=opencv`: the fast mode of OpenCV contrib's selective search."""

import cv2
import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import ProposalSettings
from rcnn.stages.ops.boxes import box_area
from rcnn.stages.ops.proposal_selection import rank_boxes, resize_for_search, select_proposals


def generate_opencv_proposals(image: np.ndarray, settings: ProposalSettings, *, jobs: int = 1) -> np.ndarray:
    """Return float32 `(n, 4)` boxes with the conventions of `proposals.selective_search`. `jobs` is unused.

    OpenCV shuffles its boxes with C's `rand()`, which all threads share, and does not expose their positions
    in its hierarchies. Its order is therefore discarded, and a box's area substitutes for its position.
    """
    search_image = resize_for_search(image, max_size=settings.size)
    try:
        search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    except AttributeError:
        raise RcnnError(
            "proposals.method=opencv needs cv2.ximgproc, which is missing: another OpenCV package has "
            "probably overwritten the contrib build. Use proposals.method=selective_search, or uninstall "
            "every opencv-* package and run: pip install opencv-contrib-python-headless"
        ) from None
    search.setBaseImage(cv2.cvtColor(search_image, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    boxes = np.array(search.process(), np.int64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = boxes[np.lexsort((*boxes.T, box_area(boxes)))]
    return select_proposals(rank_boxes([boxes], seed=settings.seed), search_image, image, settings)
