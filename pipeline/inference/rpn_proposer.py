"""The proposer of Faster R-CNN."""

from typing import TYPE_CHECKING

import numpy as np

from rcnn.config.schema import Settings
from rcnn.stages.rpn import RegionProposalNetwork

if TYPE_CHECKING:
    from rcnn.inference.model import ModelInput


class RpnProposer:
    def __init__(self, weights: dict[str, np.ndarray], settings: Settings, device: str) -> None:
        self.network = RegionProposalNetwork(weights, settings.rpn, settings.features, device=device)
        self._settings = settings

    def __call__(self, inputs: "ModelInput") -> np.ndarray:
        assert inputs.feature_map is not None
        return self.propose(inputs.feature_map, inputs.width, inputs.height, jobs=inputs.jobs)[0]

    def propose(
        self, feature_map: np.ndarray, width: int, height: int, *, jobs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(n, 4)` boxes in a `width x height` image, and their `(n,)` descending objectness."""
        settings = self._settings
        return self.network.propose(
            feature_map,
            width,
            height,
            candidate_count=settings.rpn.candidates,
            limit=settings.proposals.limit,
            jobs=jobs,
        )
