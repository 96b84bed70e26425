"""The preset `classic`: R-CNN, where the network runs on a warped crop of each region.

dataset -> proposals -> finetune -> features -> svm ------> evaluate
                                           \\--> regress --/
"""

from typing import Any

from rcnn.config.schema import Settings
from rcnn.engine.step import Graph, Step
from rcnn.presets.base import FASTER_ONLY_KEYS, Preset, build_proposals, get_proposal_stages
from rcnn.stages.backbones.spec import BLOCK_COUNT, get_backbone_spec
from rcnn.steps.backbone import build_crop_weights
from rcnn.steps.evaluate import EvaluateStep
from rcnn.steps.fc import FcStep
from rcnn.steps.finetune import FinetuneStep
from rcnn.steps.mirrored import MirroredStep
from rcnn.steps.pool5 import Pool5Step
from rcnn.steps.recall import RecallStep
from rcnn.steps.regress import RegressStep
from rcnn.steps.svm import SvmStep


class ClassicPreset(Preset):
    name = "classic"
    unused_keys = ("pool", "heads", *FASTER_ONLY_KEYS)
    encoder = "crops"

    def build_graph(self, settings: Settings) -> Graph:
        proposals = build_proposals(settings)
        backbone = build_crop_weights(settings)
        network: Step | None = None
        if _needs_finetuning(settings) and settings.finetune.frozen < BLOCK_COUNT:
            network = FinetuneStep(proposals=proposals["train"], backbone=backbone)

        pool5: dict[str, Step] = {
            "train": Pool5Step(proposals=proposals["train"], backbone=backbone, network=network),
            "truth": Pool5Step("pool5-truth", backbone=backbone, network=network),
            "test": Pool5Step(split="test", proposals=proposals["test"], backbone=backbone, network=network),
        }
        if settings.svm.mirror:
            pool5["mirrored-truth"] = MirroredStep("pool5-mirrored-truth", backbone=backbone, network=network)

        if _needs_finetuning(settings) and settings.finetune.frozen == BLOCK_COUNT:
            # With frozen convolutions, fine-tuning reads the stored pool5.
            mirrored = MirroredStep(
                "mirrored", stage="finetune", proposals=proposals["train"], backbone=backbone
            )
            network = FinetuneStep(
                features=pool5["train"], truth=pool5["truth"], mirrored=mirrored, backbone=backbone
            )

        features = pool5
        if settings.svm.layer != "pool5":
            features = {
                name: FcStep(f"fc-{name}", split=step.split, pool5=step, network=network)
                for name, step in pool5.items()
            }

        svm = SvmStep(
            features=features["train"],
            truth=features["truth"],
            mirrored_truth=features.get("mirrored-truth"),
            network=network,
        )
        regress = RegressStep(features=pool5["train"], truth=pool5["truth"])
        return Graph(
            evaluate=EvaluateStep(
                self.encoder, pool5=pool5["test"], features=features["test"], svm=svm, regress=regress
            ),
            recall=RecallStep(proposals),
            stage_names=(*get_proposal_stages(settings), "finetune", "features", "svm", "regress"),
        )

    def get_defaults(self, backbone_name: str | None) -> dict[str, Any]:
        return dict(get_backbone_spec(backbone_name).crop_defaults) if backbone_name else {}

    def get_speed_tips(self, settings: Settings) -> list[str]:
        proposal_limit = max(1, (settings.proposals.limit or 0) // 4)
        tips = [
            "--preset shared (one forward pass per image)",
            f"proposals.limit={proposal_limit} (a quarter of the features)",
        ]
        if _needs_finetuning(settings):
            if settings.finetune.frozen < BLOCK_COUNT:
                tips.append("finetune.frozen=5 (no convolution is trained)")
            tips.append("finetune.steps=0 svm.layer=pool5 (no fine-tuning)")
        return tips


def _needs_finetuning(settings: Settings) -> bool:
    """Return whether fine-tuning changes any layer that the detector uses."""
    uses_trainable_layer = settings.finetune.frozen < BLOCK_COUNT or settings.svm.layer != "pool5"
    return settings.finetune.steps != 0 and uses_trainable_layer
