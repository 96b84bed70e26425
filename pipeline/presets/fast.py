"""The preset `fast`: Fast R-CNN, where a trained head classifies and regresses pooled regions.

frozen backbone:   proposals, features -> finetune -> evaluate
trained backbone:  proposals -> finetune -> features -> evaluate
"""

from typing import ClassVar

from rcnn.config.schema import Settings
from rcnn.engine.step import Graph
from rcnn.presets.base import (
    DENSE_PROPOSAL_DEFAULTS,
    FEATURE_MAP_DEFAULTS,
    Preset,
    build_feature_maps,
    build_proposals,
)
from rcnn.stages.backbones.spec import BLOCK_COUNT
from rcnn.stages.common.errors import RcnnError
from rcnn.steps.backbone import BackboneStep
from rcnn.steps.evaluate import EvaluateStep
from rcnn.steps.fast_rcnn import FastRcnnStep
from rcnn.steps.recall import RecallStep

HEAD_DEFAULTS = {
    "finetune.frozen": BLOCK_COUNT,
    "finetune.optimiser": "adamw",
    "finetune.rate": 0.0001,
    "finetune.weight_decay": 0.05,
    "finetune.dropout": 0.2,
}


class FastPreset(Preset):
    name = "fast"
    defaults = {**FEATURE_MAP_DEFAULTS, **DENSE_PROPOSAL_DEFAULTS, **HEAD_DEFAULTS}
    unused_keys: ClassVar[tuple[str, ...]] = ("warp", "rpn", "svm", "regress", "finetune.keep")
    encoder = "head"

    def build_graph(self, settings: Settings) -> Graph:
        backbone = BackboneStep(split="none")
        proposals = build_proposals(settings)
        if settings.finetune.frozen == BLOCK_COUNT:
            maps = build_feature_maps(backbone)
            head = FastRcnnStep(
                "finetune", backbone=backbone, proposals=proposals["train"], map=maps["train"]
            )
            stage_names = "features", "proposals", "finetune"
        else:
            head = FastRcnnStep("finetune", backbone=backbone, proposals=proposals["train"])
            maps = build_feature_maps(backbone, network=head)
            stage_names = "proposals", "finetune", "features"
        return Graph(
            evaluate=EvaluateStep(self.encoder, proposals=proposals["test"], map=maps["test"], heads=head),
            recall=RecallStep(proposals),
            stage_names=stage_names,
        )

    def validate_settings(self, settings: Settings) -> None:
        method = settings.proposals.method
        if (method == "rpn") != (self.defaults.get("proposals.method") == "rpn"):
            raise RcnnError(
                f"proposals.method={method} contradicts the preset {self.name}: faster is fast with an RPN. "
                "Choose the other preset."
            )
        for component in settings.get_components("svm.classifier", "regress.method"):
            if component.is_plugin:
                raise RcnnError(
                    f"The preset {self.name} cannot use {component.display_name}, because its head "
                    "classifies and regresses. Use --preset shared or classic."
                )
        if settings.finetune.steps == 0:
            raise RcnnError(
                f"finetune.steps=0 leaves the head of the preset {self.name} untrained. Try --preset shared."
            )
