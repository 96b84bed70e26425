"""The base class of presets, and the subgraphs that several presets share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from rcnn.config.schema import FIELDS, Settings, create_settings
from rcnn.engine.step import Graph, Step
from rcnn.stages.backbones.spec import DINOV2
from rcnn.steps.backbone import BackboneStep
from rcnn.steps.feature_map import FeatureMapStep
from rcnn.steps.proposals import ProposalsStep
from rcnn.steps.rpn import RpnStep
from rcnn.steps.rpn_proposals import RpnProposalsStep

if TYPE_CHECKING:
    from rcnn.inference.model import Model
    from rcnn.inference.model_file import ModelFile

SPLITS = ("train", "test")
# One step per split, by its name.
type StepsBySplit = dict[str, Step]

# The defaults of every preset that pools its regions from one feature map per image.
FEATURE_MAP_DEFAULTS = {"backbone.name": DINOV2, "svm.background": False, "detect.vote": 0.45}
DENSE_PROPOSAL_DEFAULTS = {"proposals.limit": 3000, "proposals.min_side": 10}
FASTER_ONLY_KEYS = ("rpn.training", "rpn.training_candidates", "rpn.training_limit")


class Preset:
    name: ClassVar[str]
    # The settings that differ from the paper's.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The sections and keys that have no effect.
    unused_keys: ClassVar[tuple[str, ...]]
    # The name of the region encoder, in `rcnn.inference.encoders`.
    encoder: ClassVar[str]

    def build_graph(self, settings: Settings) -> Graph:
        """Return the steps from the dataset to the evaluation."""
        raise NotImplementedError

    def build_model(self, model_file: "ModelFile", device: str) -> "Model":
        """Return the model that a file of this preset describes."""
        from rcnn.inference.builder import build_model

        return build_model(model_file, encoder=self.encoder, device=device)

    def get_defaults(self, backbone_name: str | None) -> dict[str, Any]:
        """Return the preset's defaults for the backbone that the user selected, if any."""
        return dict(self.defaults)

    def validate_settings(self, settings: Settings) -> None:
        """Raise RcnnError if `settings` contradict the preset."""

    def get_speed_tips(self, settings: Settings) -> list[str]:
        """Return the options that would shorten a run."""
        return [f"features.size={(settings.features.size or 0) * 3 // 4} (coarser maps, in half the time)"]

    def uses_setting(self, key: str) -> bool:
        """Return whether `section.key` has any effect."""
        return key not in self.unused_keys and key.partition(".")[0] not in self.unused_keys

    def list_unused_changes(self, settings: Settings) -> list[str]:
        """Return the keys that differ from their defaults to no effect."""
        defaults = create_settings(self.get_defaults(settings.backbone.name)).select(*FIELDS)
        changed_keys = [
            key for key, value in settings.select(*FIELDS).items() if value != defaults.get(key, value)
        ]
        return [key for key in changed_keys if not self.uses_setting(key)]


def build_feature_maps(backbone: Step, *, network: Step | None = None) -> StepsBySplit:
    """Return the steps that store each image's feature map, from the initial or the trained `network`."""
    return {split: FeatureMapStep(split=split, backbone=backbone, network=network) for split in SPLITS}


def build_proposals(settings: Settings, maps: StepsBySplit | None = None) -> StepsBySplit:
    """Return the proposal steps: selective search, or an RPN that is trained on the frozen `maps`."""
    if settings.proposals.method != "rpn":
        return {split: ProposalsStep(split=split) for split in SPLITS}
    maps = maps or build_feature_maps(BackboneStep(split="none"))
    rpn = RpnStep(backbone=maps["train"].dependencies["backbone"], map=maps["train"])
    return {
        split: RpnProposalsStep(f"proposals-{split}", split=split, rpn=rpn, map=maps[split])
        for split in SPLITS
    }


def get_proposal_stages(settings: Settings) -> tuple[str, ...]:
    """Return the names of the stages of `build_proposals`."""
    return ("rpn", "proposals") if settings.proposals.method == "rpn" else ("proposals",)
