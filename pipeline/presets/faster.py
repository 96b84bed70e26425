"""The preset `faster`: Faster R-CNN, which is Fast R-CNN on the proposals of an RPN.

    frozen backbone:   features -> rpn -> proposals -> finetune -> evaluate
    trained backbone:  rpn -> finetune -> features -> rpn2 -> proposals -> finetune2 -> evaluate

With `rpn.training=joint`, `finetune` trains the RPN and the head together.
"""

from rcnn.config.schema import FIELDS, Settings
from rcnn.engine.step import Graph, Step
from rcnn.presets.base import FEATURE_MAP_DEFAULTS, StepsBySplit, build_feature_maps
from rcnn.presets.fast import HEAD_DEFAULTS, FastPreset
from rcnn.stages.backbones.spec import BLOCK_COUNT
from rcnn.steps.backbone import BackboneStep
from rcnn.steps.evaluate import EvaluateStep
from rcnn.steps.fast_rcnn import FastRcnnStep, IntermediateFastRcnnStep
from rcnn.steps.feature_map import FeatureMapStep
from rcnn.steps.recall import RecallStep
from rcnn.steps.rpn import RpnStep
from rcnn.steps.rpn_proposals import RpnProposalsStep

_SEARCH_KEYS = [
    key for key in FIELDS if key.startswith("proposals.") and not key.endswith((".method", ".limit"))
]


class FasterPreset(FastPreset):
    name = "faster"
    defaults = {**FEATURE_MAP_DEFAULTS, **HEAD_DEFAULTS, "proposals.method": "rpn", "proposals.limit": None}
    unused_keys = ("warp", "svm", "regress", "finetune.keep", *_SEARCH_KEYS)

    def build_graph(self, settings: Settings) -> Graph:
        backbone = BackboneStep(split="none")
        is_frozen = settings.finetune.frozen == BLOCK_COUNT
        maps = build_feature_maps(backbone)
        if settings.rpn.training == "joint":
            head = FastRcnnStep("finetune", backbone=backbone, map=maps["train"] if is_frozen else None)
            if not is_frozen:
                maps = build_feature_maps(backbone, network=head)
            proposals = _build_proposals(settings, head, maps)
        elif is_frozen:
            rpn = RpnStep(backbone=backbone, map=maps["train"])
            proposals = _build_proposals(settings, rpn, maps)
            head = FastRcnnStep(
                "finetune", backbone=backbone, proposals=proposals["train"], map=maps["train"]
            )
        else:
            maps, proposals, head = _build_four_steps(settings, backbone)

        stage_names = ["rpn", "finetune", "rpn2", "proposals", "finetune2"]
        stage_names.insert(0 if is_frozen else 2, "features")
        return Graph(
            evaluate=EvaluateStep(self.encoder, proposals=proposals["test"], map=maps["test"], heads=head),
            recall=RecallStep(proposals),
            stage_names=tuple(stage_names),
        )


def _build_four_steps(settings: Settings, backbone: Step) -> tuple[StepsBySplit, StepsBySplit, FastRcnnStep]:
    """Return the final maps, proposals and head of the paper's alternating training."""
    # 1. Train the RPN and its own copy of the backbone.
    rpn = RpnStep(backbone=backbone)
    rpn_maps = FeatureMapStep("map-rpn", stage="rpn", backbone=backbone, network=rpn)
    rpn_proposals = RpnProposalsStep(
        "proposals-rpn", stage="rpn", overrides=_get_training_limits(settings), rpn=rpn, map=rpn_maps
    )
    # 2. Train Fast R-CNN and the backbone, from the initial weights, on those proposals.
    head = IntermediateFastRcnnStep("finetune", backbone=backbone, proposals=rpn_proposals)
    maps = build_feature_maps(backbone, network=head)
    # 3 and 4. Train the RPN and then the head again, on the frozen backbone of step 2.
    rpn2 = RpnStep("rpn2", stage="rpn2", backbone=backbone, map=maps["train"], previous=rpn)
    proposals = _build_proposals(settings, rpn2, maps)
    head2 = FastRcnnStep(
        "finetune2",
        stage="finetune2",
        backbone=backbone,
        proposals=proposals["train"],
        map=maps["train"],
        previous=head,
    )
    return maps, proposals, head2


def _build_proposals(settings: Settings, rpn: Step, maps: StepsBySplit) -> StepsBySplit:
    return {
        "train": RpnProposalsStep(
            "proposals-train", overrides=_get_training_limits(settings), rpn=rpn, map=maps["train"]
        ),
        "test": RpnProposalsStep("proposals-test", split="test", rpn=rpn, map=maps["test"]),
    }


def _get_training_limits(settings: Settings) -> dict[str, int]:
    """Training uses more proposals than detection does."""
    return {
        "proposals.limit": settings.rpn.training_limit,
        "rpn.candidates": settings.rpn.training_candidates,
    }
