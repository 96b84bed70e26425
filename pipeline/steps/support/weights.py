"""The weights that a step runs: the initial ones, under whatever fine-tuning has changed."""

from collections.abc import Callable

from rcnn.engine.context import InputPaths, StepContext
from rcnn.stages.backbones.layers import (
    FC_LAYERS,
    HEAD_KEYS,
    get_layer_keys,
    select_convolution_weights,
    select_fc_weights,
)
from rcnn.stages.backbones.published import compute_sha256
from rcnn.stages.backbones.weights import Weights, get_weights_path, is_published, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings
from rcnn.store.hdf5 import open_hdf5, read_arrays, read_attribute


def load_initial_weights(backbone: BackboneSettings, inputs: InputPaths) -> Weights:
    """Return the weights that the input `backbone` stores, if any, and else those of `backbone.weights`."""
    stored_weights = read_arrays(inputs["backbone"][0], "weights") if "backbone" in inputs else {}
    return stored_weights or load_weights(backbone)


def load_convolution_weights(backbone: BackboneSettings, inputs: InputPaths) -> Weights:
    """Return the layers up to pool5. `inputs["network"]` is the fine-tuning artifact, if there is one."""
    finetuned = _read_finetuned_weights(inputs, lambda key: key not in HEAD_KEYS)
    return select_convolution_weights(load_initial_weights(backbone, inputs)) | finetuned


def load_fc_weights(backbone: BackboneSettings, inputs: InputPaths, last_layer: str) -> Weights:
    """Return the layers after pool5 up to `last_layer`, which fine-tuning replaces entirely."""
    keys = {key for layer in FC_LAYERS[last_layer] for key in get_layer_keys(layer)}
    return _read_finetuned_weights(inputs, keys.__contains__) or select_fc_weights(
        load_weights(backbone), last_layer
    )


def compute_pretrained_checksum(backbone: BackboneSettings) -> str:
    """Return the SHA-256 of published weights. Others are in the keys by content, and get an empty one."""
    return compute_sha256(get_weights_path(backbone)) if is_published(backbone) else ""


def load_pinned_weights(context: StepContext) -> Weights:
    """Return the initial weights, after checking them against the input `backbone`."""
    backbone = context.settings.backbone
    if read_attribute(context.inputs["backbone"][0], "checksum") != compute_pretrained_checksum(backbone):
        raise RcnnError(
            f"{get_weights_path(backbone)} is not the file of {backbone.name} that this cache was built "
            "with. If it is corrupt, delete it. If it is newer, run `rcnn features --force`."
        )
    return load_initial_weights(backbone, context.inputs)


def _read_finetuned_weights(inputs: InputPaths, is_selected: Callable[[str], bool]) -> Weights:
    """Read only the selected arrays, because fc6 alone has 150 MB."""
    if "network" not in inputs:
        return {}
    with open_hdf5(inputs["network"][0]) as file:
        return {key: dataset[()] for key, dataset in file["weights"].items() if is_selected(key)}
