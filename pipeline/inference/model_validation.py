"""Checks that a model's arrays are finite, and fit each other, its classes and its settings.

The compiled kernels check no bounds. Every ValueError names the first invalid array as `part/name`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from rcnn.stages.backbones.spec import get_backbone_spec
from rcnn.stages.backbones.validation import (
    validate_array,
    validate_convolution_weights,
    validate_fc_weights,
    validate_layer,
)
from rcnn.stages.ops.classifier import Classifier
from rcnn.stages.ops.nonlinear import ANY_OBJECT, split_stored_arrays
from rcnn.stages.ops.regressor import Regressor

if TYPE_CHECKING:
    from rcnn.inference.model_file import ModelFile


def validate_model_parts(model_file: "ModelFile", *, encoder: str) -> None:
    """Raise ValueError for a missing, misshapen or non-finite array, or TypeError for an unknown one."""
    for part, arrays in model_file.parts.items():
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{part}/{name} has NaN or infinite values")
    validate_shapes(model_file, encoder=encoder)
    # A `Predictor` would import numba, which an up-to-date `rcnn train` does not need.
    Classifier(**split_stored_arrays(model_file.parts["classifier"])[0])
    Regressor(**split_stored_arrays(model_file.parts["regressor"])[0])


def validate_shapes(model_file: "ModelFile", *, encoder: str) -> int | None:
    """Check all shapes, and return the number of feature map channels that the model takes, if any."""
    settings = model_file.settings
    uses_rpn = settings.proposals.method == "rpn"
    channel_count = get_backbone_spec(settings.backbone.name).map_channel_count
    if uses_rpn or encoder != "crops":
        with _get_part(model_file, "backbone") as arrays:
            # Beside pretrained weights, the model holds only the fine-tuned arrays.
            validate_convolution_weights(
                settings.backbone.name, arrays, allow_missing=bool(model_file.backbone_sha256)
            )
    if uses_rpn:
        channel_count = _validate_rpn(model_file, channel_count)

    bin_count = (settings.pool.grid + (2 if settings.pool.context else 0)) ** 2
    if encoder == "crops":
        classifier_width, regressor_width = _validate_crop_network(model_file)
    elif encoder == "pooled":
        with _get_part(model_file, "basis") as arrays:
            channel_count, component_count = validate_array(arrays, "directions", (channel_count, None))
            validate_array(arrays, "mean", (channel_count,))
        classifier_width = regressor_width = component_count * bin_count
    else:
        channel_count, classifier_width = _validate_head(model_file, channel_count, bin_count)
        regressor_width = classifier_width
    _validate_predictor(model_file, classifier_width, regressor_width)
    return channel_count


def _validate_predictor(model_file: "ModelFile", classifier_width: int, regressor_width: int) -> None:
    class_count = len(model_file.classes)
    with _get_part(model_file, "classifier") as arrays:
        validate_array(arrays, "softmax", (), dtype=np.bool_)
        validate_array(arrays, "trained", (class_count,), dtype=np.bool_)
        row_count = class_count + int(arrays["softmax"])
        shapes = {
            "weights": (row_count, classifier_width),
            "bias": (row_count,),
            "slope": (class_count,),
            "midpoint": (class_count,),
        }
        if any(name.startswith("background") for name in arrays):
            shapes |= {
                "background_weights": (1, classifier_width),
                "background_bias": (1,),
                "background_bound": (1,),
            }
        for name, shape in shapes.items():
            validate_array(arrays, name, shape, dtype=np.floating)
        _validate_estimators(arrays, range(ANY_OBJECT if "background_bound" in shapes else 0, class_count))
    with _get_part(model_file, "regressor") as arrays:
        validate_array(arrays, "weights", (class_count, 4, regressor_width), dtype=np.floating)
        validate_array(arrays, "bias", (class_count, 4), dtype=np.floating)
        _validate_estimators(arrays, range(class_count))


def _validate_estimators(arrays: dict[str, np.ndarray], labels: range) -> None:
    """Check the arrays of a plugin's nonlinear estimators. Their content is checked when they are loaded."""
    for label in split_stored_arrays(arrays)[1].archives:
        if label not in labels:
            raise ValueError(f"estimator_{label} has no class")
        for name in "plugin", f"estimator_{label}":
            validate_array(arrays, name, (None,), dtype=np.uint8)


def _validate_crop_network(model_file: "ModelFile") -> tuple[int, int]:
    """Return the feature lengths of the classifier and of the regressor."""
    settings = model_file.settings
    pool5_length = get_backbone_spec(settings.backbone.name).compute_pool5_length(settings.warp.size)
    with _get_part(model_file, "regressor") as arrays:
        pool5_length = validate_array(arrays, "weights", (None, 4, pool5_length), dtype=np.floating)[2]
    with _get_part(model_file, "network") as arrays:
        validate_convolution_weights(settings.backbone.name, arrays)
        return validate_fc_weights(arrays, settings.svm.layer, pool5_length), pool5_length


def _validate_head(model_file: "ModelFile", channel_count: int | None, bin_count: int) -> tuple[int, int]:
    """Return the number of input channels, and the width of fc7."""
    with _get_part(model_file, "heads") as arrays:
        if "reduce.weight" in arrays:
            pooled_channel_count, channel_count = validate_layer(arrays, "reduce", (None, channel_count))
        else:
            channel_count = channel_count or validate_layer(arrays, "fc6", (None, None))[1] // bin_count
            pooled_channel_count = channel_count
        fc6_width, _ = validate_layer(arrays, "fc6", (None, pooled_channel_count * bin_count))
        return channel_count, validate_layer(arrays, "fc7", (None, fc6_width))[0]


def _validate_rpn(model_file: "ModelFile", channel_count: int | None) -> int:
    """Return the number of input channels."""
    with _get_part(model_file, "rpn") as arrays:
        anchor_count, _ = validate_array(arrays, "anchors", (None, 2), dtype=np.floating)
        channel_count = channel_count or validate_layer(arrays, "window", (None, None))[1] // 9
        width, _ = validate_layer(arrays, "window", (None, 9 * channel_count))
        validate_layer(arrays, "scores", (2 * anchor_count, width))
        validate_layer(arrays, "offsets", (4 * anchor_count, width))
    return channel_count


@contextmanager
def _get_part(model_file: "ModelFile", part: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a part's arrays, and prefix its name to any ValueError."""
    try:
        yield model_file.parts.get(part, {})
    except ValueError as error:
        raise ValueError(f"{part}/{error}") from None
