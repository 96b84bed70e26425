"""An experiment's settings, dataset and code as they are during one call."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

from rcnn.datasets.types import Sample
from rcnn.engine.options import ExperimentOptions
from rcnn.engine.planner import Planner
from rcnn.engine.runner import Runner
from rcnn.engine.step import SELECTED_SPLIT, Graph, PerImageStep, Step, sort_topologically
from rcnn.engine.workspace import Workspace
from rcnn.store.imported_sources import record_imported_sources


class Session:
    """Resolves `options` on construction. Use it in a `with` block, which saves the stat cache."""

    def __init__(self, options: ExperimentOptions) -> None:
        self.options = options
        self.preset, settings = options.load_settings()
        self.workspace = Workspace(settings, options.get_cache_directory())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workspace.stat_cache.save()
        record_imported_sources()

    def build_graph(self, *, forced_stages: Collection[str] = ()) -> Graph:
        """Return the preset's graph, with `finetune.keep` applied outside `forced_stages`."""
        settings = self.workspace.settings
        graph = self.preset.build_graph(settings)
        for step in sort_topologically([graph.evaluate]):
            if step.stage not in forced_stages and any(settings.select(step.reuse_setting).values()):
                Planner(self.workspace).pin_reusable_artifact(step)
        return graph

    def run_steps(
        self, targets: Sequence[Step], *, forced_stages: Collection[str] = (), touch: bool = False
    ) -> Planner:
        """Bring steps of `build_graph` up to date, and return the planner that holds their artifacts."""
        options = self.options
        runner = Runner(
            self.workspace,
            self.preset,
            device=options.device,
            jobs=options.jobs,
            scheduler=options.get_scheduler(),
        )
        runner.run(targets, forced_stages=forced_stages, touch=touch)
        return runner.planner

    def run_on_sample(self, targets: Mapping[str, Step], sample: Sample) -> dict[str, list[str]]:
        """Run the per-image steps among `targets` on `sample` alone, and return each target's artifact path.

        A per-image key does not depend on the split, so these are the artifacts that a whole run uses. What
        the targets need trained is trained on the whole training split.
        """
        self.workspace.selected_samples = (sample,)
        copies: dict[Step, Step] = {}
        for step in sort_topologically(targets.values()):
            if isinstance(step, PerImageStep):
                dependencies = {name: copies.get(other, other) for name, other in step.dependencies.items()}
                copies[step] = step.copy_for_split(SELECTED_SPLIT, dependencies)
        steps = {name: copies.get(step, step) for name, step in targets.items()}
        states = self.run_steps(list(steps.values())).states
        return {name: states[step].paths for name, step in steps.items()}
