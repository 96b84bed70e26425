"""Building a `Model` from the content of a model file."""

from collections.abc import Callable

import numpy as np

from rcnn.inference.encoders import REGION_ENCODERS
from rcnn.inference.model import Model, ModelInput, create_predictor
from rcnn.inference.model_file import ModelFile
from rcnn.inference.model_validation import validate_shapes
from rcnn.inference.search_proposer import SearchProposer
from rcnn.stages.backbones.published import compute_sha256
from rcnn.stages.backbones.weights import Weights, get_weights_path, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.feature_maps import FeatureMapExtractor
from rcnn.store.map_file import dequantize_map, quantize_map


def build_model(model_file: ModelFile, *, encoder: str, device: str) -> Model:
    """Return the model on `device`. `encoder` is a name in `REGION_ENCODERS`."""
    settings = model_file.settings
    encoder_class = REGION_ENCODERS.load(encoder)
    uses_rpn = settings.proposals.method == "rpn"
    proposer: Callable[[ModelInput], np.ndarray] = SearchProposer(settings.proposals)
    if uses_rpn:
        if "rpn" not in model_file.parts:
            raise RcnnError("This model was trained without an RPN, so proposals.method cannot be rpn.")
        from rcnn.inference.rpn_proposer import RpnProposer  # Imports torch.

        proposer = RpnProposer(model_file.parts["rpn"], settings, device)
    uses_feature_map = uses_rpn or encoder_class.uses_feature_map
    return Model(
        backbone=_build_backbone(model_file, encoder, device) if uses_feature_map else None,
        proposer=proposer,
        encoder=encoder_class(model_file.parts, settings, device),
        predictor=create_predictor(model_file.parts, settings),
    )


def _build_backbone(model_file: ModelFile, encoder: str, device: str) -> Callable[[ModelInput], np.ndarray]:
    settings = model_file.settings
    extractor = FeatureMapExtractor(_load_backbone_weights(model_file), settings.backbone, device=device)
    expected_channel_count = validate_shapes(model_file, encoder=encoder)

    def compute_feature_map(inputs: ModelInput) -> np.ndarray:
        assert inputs.image
        feature_map = extractor.extract(inputs.image.pixels, settings.features, jobs=inputs.jobs)
        if feature_map.shape[2] != expected_channel_count:
            raise RcnnError(
                f"The model is corrupt: it takes {expected_channel_count} channels, "
                f"but its backbone gives {feature_map.shape[2]}."
            )
        # Quantized as in the cache, so that a model file and its cached run agree.
        return dequantize_map(quantize_map(feature_map, settings.features.storage))

    return compute_feature_map


def _load_backbone_weights(model_file: ModelFile) -> Weights:
    """Return the stored arrays, over the pretrained weights if the model refers to those."""
    stored_weights = model_file.parts.get("backbone", {})
    if not model_file.backbone_sha256:
        return stored_weights
    backbone = model_file.settings.backbone
    path = get_weights_path(backbone)
    if compute_sha256(path) != model_file.backbone_sha256:
        raise RcnnError(
            f"{path} is not the file of {backbone.name} that this model was trained with, whose SHA-256 is "
            f"{model_file.backbone_sha256}. Delete a corrupt download, or give the file as backbone.weights."
        )
    return load_weights(backbone) | stored_weights
