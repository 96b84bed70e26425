"""Per-image data that the stages exchange: regions, their features, ground truth and detections.

Boxes are float32 `[x1, y1, x2, y2]` in image pixels. Labels are class indices from 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class RegionFeatures(Protocol):
    """The `(n, d)` feature matrix of one image's regions, independent of how it is computed or stored."""

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the float32 `(len(indices), d)` features of the regions at `indices`."""

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return the float32 `(n, k)` dot products of all regions with `(k, d)` weights."""


@dataclass(frozen=True)
class ArrayFeatures:
    """`RegionFeatures` backed by a float32 `(n, d)` array in memory."""

    values: np.ndarray

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the `(len(indices), d)` features of the regions at `indices`."""
        return self.values[indices]

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return the `(n, k)` dot products of all regions with `(k, d)` weights."""
        return self.values @ weights.T


def select_features(features: RegionFeatures, mask: np.ndarray) -> RegionFeatures:
    """Return the features of the regions where the `(n,)` mask is true."""
    return features if mask.all() else ArrayFeatures(features.read_rows(np.flatnonzero(mask)))


@dataclass(frozen=True)
class Regions:
    """One image's `(n, 4)` proposals, with the input features of the classifier and of the regressor."""

    boxes: np.ndarray
    classifier_features: RegionFeatures
    regressor_features: RegionFeatures


@dataclass(frozen=True)
class GroundTruth:
    """One image's annotations.

    Objects have `(m, 4)` `boxes`, `(m,)` `labels` and an `(m,)` `difficult` mask. COCO's crowd regions are
    not objects: they have `(k, 4)` `crowd_boxes` and `(k,)` `crowd_labels`.
    """

    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    crowd_boxes: np.ndarray
    crowd_labels: np.ndarray


@dataclass(frozen=True)
class LabeledRegions:
    """A training image. Its `(n, 4)` `boxes` are the proposals, followed by the ground-truth boxes."""

    boxes: np.ndarray
    ground_truth: GroundTruth
    features: RegionFeatures

    @property
    def proposals(self) -> np.ndarray:
        """`boxes` without the ground-truth boxes."""
        return self.boxes[: len(self.boxes) - len(self.ground_truth.boxes)]

    @property
    def ground_truth_indices(self) -> np.ndarray:
        """The indices of the ground-truth boxes in `boxes`."""
        return np.arange(len(self.proposals), len(self.boxes))


@dataclass(frozen=True)
class Detections:
    """`(n, 4)` boxes, `(n,)` labels and `(n,)` scores. Indexing selects from all three.

    Labels are class indices. A `Detector` converts these to `rcnn.Detections`, which have class names.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        return Detections(self.boxes[index], self.labels[index], self.scores[index])


def concatenate_detections(per_image: Sequence[Detections]) -> tuple[Detections, np.ndarray]:
    """Return the detections of one or more images as one table, and the `(n,)` image index of each row."""
    columns = zip(*(vars(detections).values() for detections in per_image), strict=True)
    image_indices = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
    return Detections(*map(np.concatenate, columns)), image_indices
