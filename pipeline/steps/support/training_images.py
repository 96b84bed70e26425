"""The training images as the RPN and Fast R-CNN take them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rcnn.datasets.ground_truth import create_ground_truth
from rcnn.datasets.images.decoding import read_image
from rcnn.engine.context import StepContext
from rcnn.stages.training.image_batches import TrainableBackbone, TrainingImage
from rcnn.steps.support.lazy_sequence import LazySequence
from rcnn.steps.support.weights import load_pinned_weights
from rcnn.store.hdf5 import read_boxes
from rcnn.store.map_file import read_map


def load_training_images(context: StepContext) -> Sequence[TrainingImage]:
    """Return images that load the input `map` if there is one, and else their pixels."""
    inputs = context.inputs

    def load(index: int) -> TrainingImage:
        sample = context.samples[index]

        def load_values() -> np.ndarray:
            return read_map(inputs["map"][index]) if "map" in inputs else read_image(sample.path).pixels

        truth = create_ground_truth(sample, context.classes)
        image = TrainingImage(sample.width, sample.height, truth, load_values, name=str(sample.path))
        return (
            replace(image, proposals=read_boxes(inputs["proposals"][index]))
            if "proposals" in inputs
            else image
        )

    return LazySequence(load, len(context.samples))


def load_trainable_backbone(context: StepContext) -> TrainableBackbone | None:
    """Return None if the step trains on stored maps."""
    if "map" in context.inputs:
        return None
    settings = context.settings
    return TrainableBackbone(settings.backbone.name, load_pinned_weights(context), settings.finetune.frozen)
