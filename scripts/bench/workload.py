"""The input of a timed function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rcnn.config.schema import Settings
from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.images.decoding import read_image
from rcnn.datasets.types import Sample
from rcnn.stages.common.structures import GroundTruth, LabeledRegions
from rcnn.steps.support.labeled_regions import load_labeled_regions
from rcnn.store.hdf5 import read_boxes
from scripts.bench.timer import Timer


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All fields but `timer` are those of the `StepContext` that the corresponding step receives."""

    jobs: int
    settings: Settings = field(default_factory=Settings)
    samples: Sequence[Sample] = ()
    classes: Sequence[str] = ()
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Runs during the timed function, which may restart or stop it to exclude a part of its work.
    timer: Timer = field(default_factory=Timer)

    def load_images(self) -> list[np.ndarray]:
        """Return one uint8 RGB array per sample."""
        return [read_image(sample.path).pixels for sample in self.samples]

    def create_ground_truths(self) -> list[GroundTruth]:
        """Return the annotations per sample."""
        return [create_ground_truth(sample, self.classes) for sample in self.samples]

    def load_proposals(self) -> list[np.ndarray]:
        """Return the `(n, 4)` proposals per sample."""
        return list(map(read_boxes, self.inputs["proposals"]))

    def load_pool5_regions(self) -> Sequence[LabeledRegions]:
        """Return the regions per sample. Their pool5 features are read on access."""
        return load_labeled_regions(self, "pool5")


# A picklable function that imports, loads and warms up, and returns the function to time.
type Setup = Callable[[Workload], Callable[[], Any]]
