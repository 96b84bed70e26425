"""A sample's labels as the arrays that the stages take."""

from collections.abc import Sequence

import numpy as np

from rcnn.datasets.types import Sample
from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.ops.boxes import as_boxes


def create_ground_truth(sample: Sample, classes: Sequence[str]) -> GroundTruth:
    """Return the sample's objects and crowds, labeled with indices into `classes`."""
    objects = [annotation for annotation in sample.objects if not annotation.crowd]
    crowds = [annotation for annotation in sample.objects if annotation.crowd]
    return GroundTruth(
        boxes=as_boxes([annotation.box for annotation in objects]),
        labels=np.array([classes.index(annotation.label) for annotation in objects], np.int64),
        difficult=np.array([annotation.difficult for annotation in objects], bool),
        crowd_boxes=as_boxes([annotation.box for annotation in crowds]),
        crowd_labels=np.array([classes.index(annotation.label) for annotation in crowds], np.int64),
    )
