"""The training images as the SVMs and regressors take them, read from the cache one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.engine.context import StepContext
from rcnn.inference.encoders import REGION_ENCODERS
from rcnn.stages.common.structures import LabeledRegions, RegionFeatures
from rcnn.steps.support.lazy_sequence import LazySequence
from rcnn.store.feature_file import StoredFeatures
from rcnn.store.hdf5 import read_arrays, read_boxes
from rcnn.store.map_file import read_map


def load_labeled_regions(context: StepContext, layer: str) -> Sequence[LabeledRegions]:
    """Return each image's regions, pooled from the input `map`, or else with the stored features `layer`."""
    load = _create_pooling_loader(context) if "map" in context.inputs else _create_crop_loader(context, layer)
    return LazySequence(load, len(context.samples))


def _create_pooling_loader(context: StepContext) -> Callable[[int], LabeledRegions]:
    parts = {"basis": read_arrays(context.inputs["basis"][0])}
    encoder = REGION_ENCODERS.load("pooled")(parts, context.settings, context.device)

    def load(index: int) -> LabeledRegions:
        sample = context.samples[index]
        truth = create_ground_truth(sample, context.classes)
        boxes = np.vstack([read_boxes(context.inputs["proposals"][index]), truth.boxes])
        features = _LazyFeatures(
            lambda: encoder.pool(read_map(context.inputs["map"][index]), boxes, sample.width, sample.height)
        )
        return LabeledRegions(boxes, truth, features)

    return load


def _create_crop_loader(context: StepContext, layer: str) -> Callable[[int], LabeledRegions]:
    """The ground-truth boxes have their own files, so that editing a label keeps the proposals' features."""
    truth_inputs = [context.inputs[name] for name in ("truth", "mirrored_truth") if name in context.inputs]

    def load(index: int) -> LabeledRegions:
        sample = context.samples[index]
        # A mirrored crop counts as a second object with the same box.
        truth = create_ground_truth(
            sample._replace(objects=sample.objects * len(truth_inputs)), context.classes
        )
        object_count = len(truth.boxes) // len(truth_inputs)
        path = context.inputs["features"][index]
        proposals = read_boxes(path)
        features: RegionFeatures = StoredFeatures(path, layer)
        for position, paths in enumerate(truth_inputs):
            features = _ConcatenatedFeatures(
                features, StoredFeatures(paths[index], layer), len(proposals) + position * object_count
            )
        return LabeledRegions(np.vstack([proposals, truth.boxes]), truth, features)

    return load


@dataclass(frozen=True)
class _ConcatenatedFeatures:
    first: RegionFeatures
    second: RegionFeatures
    first_count: int

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        is_second = indices >= self.first_count
        if not is_second.any():
            return self.first.read_rows(indices)
        second_rows = self.second.read_rows(indices[is_second] - self.first_count)
        rows = np.empty((len(indices), second_rows.shape[1]), np.float32)
        rows[is_second] = second_rows
        if not is_second.all():
            rows[~is_second] = self.first.read_rows(indices[~is_second])
        return rows

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        return np.vstack([self.first.compute_scores(weights), self.second.compute_scores(weights)])


class _LazyFeatures:
    """Loads on access. Only `compute_scores` keeps the result, because regression holds many at once."""

    def __init__(self, load: Callable[[], RegionFeatures]) -> None:
        self._load = load
        self._features: RegionFeatures | None = None

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        return (self._features or self._load()).read_rows(indices)

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        self._features = self._features or self._load()
        return self._features.compute_scores(weights)
