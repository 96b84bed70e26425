"""The preset `shared`: the classic learners on regions that are pooled from one feature map per image.

dataset -> proposals -+-> svm ------> evaluate
       \\-> features --+-> regress --/
"""

from rcnn.config.schema import Settings
from rcnn.engine.step import Graph
from rcnn.presets.base import (
    DENSE_PROPOSAL_DEFAULTS,
    FASTER_ONLY_KEYS,
    FEATURE_MAP_DEFAULTS,
    Preset,
    build_feature_maps,
    build_proposals,
    get_proposal_stages,
)
from rcnn.stages.common.errors import RcnnError
from rcnn.steps.backbone import BackboneStep
from rcnn.steps.evaluate import EvaluateStep
from rcnn.steps.pca import PcaStep
from rcnn.steps.recall import RecallStep
from rcnn.steps.regress import RegressStep
from rcnn.steps.svm import SvmStep


class SharedPreset(Preset):
    name = "shared"
    defaults = {
        **FEATURE_MAP_DEFAULTS,
        **DENSE_PROPOSAL_DEFAULTS,
        "svm.positive_iou": 0.6,
        "regress.ridge": 300.0,
    }
    unused_keys = ("warp", "finetune", "heads", "svm.layer", "svm.mirror", *FASTER_ONLY_KEYS)
    encoder = "pooled"

    def build_graph(self, settings: Settings) -> Graph:
        maps = build_feature_maps(BackboneStep(split="none"))
        proposals = build_proposals(settings, maps)
        pca = PcaStep(map=maps["train"])
        svm = SvmStep(proposals=proposals["train"], map=maps["train"], basis=pca)
        regress = RegressStep(proposals=proposals["train"], map=maps["train"], basis=pca)
        return Graph(
            evaluate=EvaluateStep(
                self.encoder,
                proposals=proposals["test"],
                map=maps["test"],
                basis=pca,
                svm=svm,
                regress=regress,
            ),
            recall=RecallStep(proposals),
            stage_names=(*get_proposal_stages(settings), "features", "svm", "regress"),
        )

    def validate_settings(self, settings: Settings) -> None:
        if settings.svm.classifier == "softmax":
            raise RcnnError(
                "The preset shared trains no softmax. Set svm.classifier=svm, or use --preset fast."
            )
