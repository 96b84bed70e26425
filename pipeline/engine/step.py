"""The base classes of steps, and the graph that they form."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from rcnn.config.schema import Settings
    from rcnn.datasets.types import Sample
    from rcnn.engine.context import StepContext

# The arrays of a model file, by part and name.
type ModelParts = dict[str, dict[str, np.ndarray]]
# The split of the steps that run on the images that a caller has asked for.
SELECTED_SPLIT = "selected"


class ExternalInput(StrEnum):
    """What a step can read from outside the cache. The values are shown by `rcnn status`."""

    IMAGES = "images"
    IMAGE_SIZES = "image sizes"
    GROUND_TRUTH_BOXES = "ground-truth boxes"
    LABELS = "labels"
    CLASSES = "classes"
    CALIBRATION_SPLIT = "calibration split"
    WEIGHTS = "backbone.weights"


class Cost(NamedTuple):
    """`gflop` counts the matrix products that one core would do in the same time."""

    gflop: float = 0
    byte_count: float = 0


class Step:
    """A node of the graph, which builds one artifact from a split. Subclass it once per artifact kind.

    The artifact's key covers the declared settings and external inputs, the content of the dependencies, and
    the code that the subclass's module imports. A subclass imports numpy and torch only inside its methods,
    because `rcnn status` loads it too.
    """

    # The name of the artifacts' directory in the cache.
    kind: ClassVar[str]
    # The stage that the step belongs to, unless the constructor gets another.
    stage: str
    # The sections and keys that the step can read. Reading any other raises an error.
    setting_keys: tuple[str, ...] = ()
    external_inputs: tuple[ExternalInput, ...] = ()
    # Whether the split must have labeled objects.
    requires_objects: ClassVar[bool] = False
    # The boolean setting, if any, that allows reusing an artifact trained on other images or labels.
    reuse_setting: ClassVar[str] = ""

    def __init__(
        self,
        name: str | None = None,
        *,
        split: str = "train",
        stage: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        **dependencies: "Step | None",
    ) -> None:
        """`split` is "train", "test", "all" or "none". `overrides` replace settings for this step alone.

        Each dependency that is not None becomes `context.inputs[name]`.
        """
        self.name = name or (f"{self.kind}-{split}" if isinstance(self, PerImageStep) else self.kind)
        self.split = split
        self.stage = stage or self.stage
        self.overrides = overrides or {}
        self.dependencies = {name: step for name, step in dependencies.items() if step}
        # The key of an earlier artifact that is used whatever has changed since.
        self.pinned_key: str | None = None
        self.extend_declarations()

    def __getstate__(self) -> dict[str, Any]:
        """Send a worker this step without the rest of the graph."""
        return vars(self) | {"dependencies": {}}

    def extend_declarations(self) -> None:
        """Add the `setting_keys` and `external_inputs` that only some `dependencies` call for."""

    def get_implementations(self, settings: "Settings") -> Iterable[str]:
        """Return the modules that the step loads from a registry, so that its key covers them too."""
        return ()

    def validate(self, settings: "Settings") -> None:
        """Raise RcnnError if `run` is bound to fail. This is called before any step runs."""

    def is_outdated(self, settings: "Settings", paths: Sequence[str]) -> bool:
        """Return whether an input that no key can cover has changed since the artifacts at `paths`.

        This is called only before a run that has other work to do, so it may import torch.
        """
        return False

    def estimate_cost(self, settings: "Settings", samples: "Sequence[Sample]") -> Cost:
        """Return the approximate cost of running on `samples`."""
        return Cost()

    def run(self, context: "StepContext") -> bytes:
        """Return the artifact as an HDF5 file. Its attribute `summary` is what the stage's command prints."""
        raise NotImplementedError

    def format_summary(self, summary: Mapping[str, Any]) -> Iterable[str]:
        """Return the artifact's `summary` as lines of text."""
        return ()

    def export_model_parts(
        self, settings: "Settings", paths: Sequence[str], inputs: Mapping[str, Sequence[str]]
    ) -> ModelParts:
        """Return the arrays that the artifacts at `paths` add to the model file. Later steps override."""
        return {}


class PerImageStep(Step):
    """A step with one artifact per image, which is cached, resumed and distributed image by image."""

    def prepare(self, context: "StepContext") -> Callable[[int], bytes]:
        """Load what all images share, and return a thread-safe function from an image index to its file."""
        raise NotImplementedError

    def copy_for_split(self, split: str, dependencies: dict[str, Step]) -> "PerImageStep":
        """Return this step on other images. The per-image `dependencies` must have that `split` too."""
        step = copy.copy(self)
        step.name = f"{self.name.removesuffix(f'-{self.split}')}-{split}"
        step.split = split
        step.dependencies = dependencies
        return step


@dataclass(frozen=True)
class Graph:
    """A preset's steps: `evaluate`, `recall`, and all that they depend on."""

    evaluate: Step
    # The recall of the proposals depends on the labels, so it is no part of their stage.
    recall: Step
    # The stages in display order. One that has no step is not needed with these settings.
    stage_names: tuple[str, ...]

    def get_stages(self) -> dict[str, list[Step]]:
        """Return the steps of each stage, in topological order."""
        stages: dict[str, list[Step]] = {name: [] for name in self.stage_names}
        for step in sort_topologically([*self.recall.dependencies.values(), self.evaluate]):
            stages.setdefault(step.stage, []).append(step)
        return stages


def sort_topologically(targets: Iterable[Step]) -> list[Step]:
    """Return the targets and their transitive dependencies, each after the steps that it depends on."""
    dependencies: dict[Step, Iterable[Step]] = {}
    pending = list(targets)
    for step in pending:
        if step not in dependencies:
            dependencies[step] = step.dependencies.values()
            pending += step.dependencies.values()
    return list(TopologicalSorter(dependencies).static_order())
