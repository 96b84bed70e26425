"""The proposer that needs no training: selective search, or another of `PROPOSAL_METHODS`."""

from typing import TYPE_CHECKING

import numpy as np

from rcnn.datasets.images.decoding import DecodedImage, get_box_scale
from rcnn.stages.common.components import PROPOSAL_METHODS
from rcnn.stages.common.settings import ProposalSettings
from rcnn.stages.ops.boxes import box_area, clip_boxes_to_image
from rcnn.stages.ops.plugin_outputs import parse_proposals

if TYPE_CHECKING:
    from rcnn.inference.model import ModelInput


class SearchProposer:
    def __init__(self, settings: ProposalSettings) -> None:
        self._settings = settings

    def __call__(self, inputs: "ModelInput") -> np.ndarray:
        assert inputs.image
        return self.propose(inputs.image, jobs=inputs.jobs)

    def propose(self, image: DecodedImage, *, jobs: int) -> np.ndarray:
        """Return float32 `(n, 4)` boxes in pixels of the original image, in descending rank."""
        method = PROPOSAL_METHODS.get(self._settings.method)
        # The method gets a copy, which it may overwrite.
        boxes = method(image.pixels.copy(), settings=self._settings, jobs=jobs)
        if method.is_plugin:
            boxes = parse_proposals(boxes, method)
        boxes = boxes * get_box_scale(image.width, image.height)
        boxes = clip_boxes_to_image(boxes, image.width, image.height)
        return boxes[box_area(boxes) > 0][: self._settings.limit]
