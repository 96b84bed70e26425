"""`Experiment`: everything that the commands do with one dataset, preset and cache.

numpy and the model's modules are imported only where they are needed, because `rcnn status` runs this too.
"""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rcnn.config.grid import expand_grid
from rcnn.datasets.lookup import ImageReference, find_sample
from rcnn.datasets.types import Sample
from rcnn.engine.clean import OutdatedGroup, delete_outdated_artifacts, find_outdated_artifacts
from rcnn.engine.options import ExperimentOptions, PathLike
from rcnn.engine.planner import Planner
from rcnn.engine.session import Session
from rcnn.engine.status import Status, get_stage_statuses
from rcnn.engine.step import Graph
from rcnn.engine.workspace import get_data_path
from rcnn.reporting.results import Comparison, ComparisonRun, StageSummary, summarize_metrics, summarize_steps
from rcnn.reporting.run_summary import RunSummaryLogger
from rcnn.stages.common.errors import RcnnError
from rcnn.steps.evaluate import EvaluateStep

if TYPE_CHECKING:
    import numpy as np

    from rcnn.inference.detector import Detector
    from rcnn.inference.metrics import Metrics

logger = logging.getLogger(__name__)


class Experiment:
    """`Experiment("data", preset="shared").evaluate()` runs what `rcnn evaluate` runs, on the same cache.

    The arguments are the options of the commands. Relative paths and `rcnn.toml` are in the working directory
    at construction. Every call reads the current settings files, labels, images and plugins, and runs only
    the stages that are out of date.
    """

    def __init__(
        self,
        data: PathLike | None = None,
        *,
        preset: str | None = None,
        settings: Mapping[str, Any] | None = None,
        config: PathLike | None = None,
        cache: PathLike = "cache",
        device: str = "auto",
        jobs: int | None = None,
        scheduler: PathLike | None = None,
        use_project_file: bool = True,
    ) -> None:
        self._options = ExperimentOptions(
            data=data,
            preset=preset,
            settings=copy.deepcopy(dict(settings or {})),
            config=config,
            cache=cache,
            device=device,
            jobs=jobs,
            scheduler=scheduler,
            use_project_file=use_project_file,
        )
        self._summary_logger = RunSummaryLogger()
        # Invalid settings and a missing dataset fail here. The labels are read by the first call.
        selected_preset, merged = self._options.load_settings()
        self._description = f"{str(get_data_path(merged))!r}, preset={selected_preset.name!r}"

    def __repr__(self) -> str:
        settings = self._options.settings
        return f"Experiment({self._description}{f', settings={settings}' if settings else ''})"

    def evaluate(self, *, force: bool = False, touch: bool = False) -> "Metrics":
        """Run every stage that is out of date, and return the metrics on the evaluation split.

        `force` and `touch` are as in `run_stage`.
        """
        with self._open_session() as session:
            return _evaluate(session, force=force, touch=touch)

    def train(self, path: PathLike | None = None, *, force: bool = False, touch: bool = False) -> "Detector":
        """Run every stage that is out of date, or all with `force`, and return the trained detector.

        The model file is written only if there is a `path`.
        """
        from rcnn.inference.detector import Detector
        from rcnn.inference.model_assembly import assemble_model
        from rcnn.inference.model_file import read_model_file

        if path is None:
            with self._open_session() as session:
                model_file = assemble_model(*_train(session, force=force, touch=touch), session.preset.name)
        else:
            self.write_model(path, force=force, touch=touch)
            model_file = read_model_file(Path(path).expanduser())
        return Detector(model_file, self._options.device, self._options.jobs)

    def write_model(self, path: PathLike, *, force: bool = False, touch: bool = False) -> "Metrics":
        """Do what `train(path)` does, but return the model's metrics instead of loading it."""
        from rcnn.inference.model_assembly import save_model
        from rcnn.inference.model_file import validate_model_destination

        path = Path(path).expanduser()
        with self._open_session() as session:
            validate_model_destination(path)
            planner, graph = _train(session, force=force, touch=touch)
            save_model(path, planner, graph, session.preset.name)
            return _read_metrics(planner, graph)

    def compare(self, grid: Mapping[str, Iterable[Any]]) -> Comparison:
        """Evaluate every combination in `grid`, such as `{"svm.c": [0.001, 0.01], "preset": [...]}`.

        A combination that fails has its `error` in the result. If all fail, the first error is raised.
        """
        return compare_experiments(self._options, expand_grid(grid.items()))

    def run_stage(self, stage: str, *, force: bool = False, touch: bool = False) -> StageSummary:
        """Bring a stage and its dependencies up to date, and return its summary.

        `force` reruns the stage itself, and `touch` accepts artifacts that differ by their code alone.
        """
        if stage == "evaluate":
            return summarize_metrics(self.evaluate(force=force, touch=touch))
        forced_stages = [stage] if force else []
        with self._open_session() as session:
            graph = session.build_graph(forced_stages=forced_stages)
            stages = graph.get_stages()
            if stage not in stages:
                raise RcnnError(
                    f"The preset {session.preset.name} has no stage {stage}, but: {', '.join(stages)}."
                )
            # The step that is named after the stage, or else all of its steps.
            steps = [step for step in stages[stage] if step.name == stage] or stages[stage]
            targets = [graph.recall] if stage == "proposals" else steps
            if not targets:
                return StageSummary([f"The stage {stage} is not needed with these settings."], {})
            return summarize_steps(
                session.run_steps(targets, forced_stages=forced_stages, touch=touch), targets
            )

    def get_samples(self, split: Literal["train", "test"]) -> Sequence[Sample]:
        """Return the labeled images that the experiment trains on ("train"), or evaluates on ("test")."""
        if split not in ("train", "test"):
            raise RcnnError(f"split must be 'train' or 'test', got {split!r}.")
        with self._open_session() as session:
            return session.workspace.get_samples(split)

    def get_proposals(self, image: ImageReference) -> "np.ndarray":
        """Return the float32 `(n, 4)` proposals that detection uses in an image of the dataset, best first.

        `image` is its path, its name in the dataset, or its sample. No other image is processed, unless an
        RPN has to be trained first.
        """
        from rcnn.store.hdf5 import read_boxes

        with self._open_session() as session:
            sample = find_sample(session.workspace.dataset, image)
            step = session.build_graph().recall.dependencies["test"]
            [path] = session.run_on_sample({"proposals": step}, sample)["proposals"]
            return read_boxes(path)

    def get_features(self, image: ImageReference) -> "np.ndarray":
        """Return the classifier's float32 `(n, d)` input features, one row per box of `get_proposals(image)`.

        What the features depend on is trained first: a fine-tuned network, a PCA or a head, but no SVM.
        """
        from rcnn.engine.hardware import limit_native_threads, resolve_device

        with self._open_session() as session:
            sample = find_sample(session.workspace.dataset, image)
            step = session.build_graph().evaluate
            assert isinstance(step, EvaluateStep)
            paths = session.run_on_sample(step.get_feature_dependencies(), sample)
            device = resolve_device(self._options.device)
            with limit_native_threads():
                return step.load_features(sample, paths, session.workspace.settings, device)

    def write_report(self, path: PathLike) -> None:
        """Bring the evaluation up to date, and write the HTML report."""
        from rcnn.reporting.report.page import validate_report_destination, write_report

        path = Path(path).expanduser()
        with self._open_session() as session:
            validate_report_destination(path)
            graph = session.build_graph()
            write_report(path, session.run_steps([graph.evaluate]), graph, session.preset)

    def get_status(self) -> Status:
        """Return whether each stage is up to date, and if not, why."""
        with self._open_session() as session:
            return get_stage_statuses(Planner(session.workspace), session.build_graph())

    def find_outdated_artifacts(self) -> list[OutdatedGroup]:
        """Return the artifacts that `rcnn clean` offers to delete, by step and cause."""
        with self._open_session() as session:
            return find_outdated_artifacts(Planner(session.workspace), session.build_graph())

    def delete_outdated_artifacts(self, groups: Iterable[OutdatedGroup] | None = None) -> int:
        """Delete the outdated artifacts, or only those that are also in `groups`, and return their number."""
        groups = self.find_outdated_artifacts() if groups is None else groups
        artifacts = [artifact for group in groups for artifact in group.artifacts]
        with self._open_session() as session:
            return delete_outdated_artifacts(Planner(session.workspace), session.build_graph(), artifacts)

    def _open_session(self) -> Session:
        session = Session(self._options)
        self._summary_logger.log(session.workspace, session.preset)
        return session


def compare_experiments(options: ExperimentOptions, combinations: Sequence[dict[str, Any]]) -> Comparison:
    """Evaluate `options` with each result of `expand_grid`."""
    runs = []
    for index, combination in enumerate(combinations):
        logger.info(f"Run {index + 1} of {len(combinations)}")
        try:
            with Session(options.with_overrides(combination)) as session:
                RunSummaryLogger().log(session.workspace, session.preset)
                runs.append(ComparisonRun(combination, _evaluate(session)))
        except RcnnError as error:
            runs.append(ComparisonRun(combination, error=str(error)))
    if not any(run.metrics for run in runs):
        raise RcnnError(runs[0].error)
    return Comparison(runs)


def _evaluate(session: Session, *, force: bool = False, touch: bool = False) -> "Metrics":
    forced_stages = ["evaluate"] if force else []
    graph = session.build_graph(forced_stages=forced_stages)
    return _read_metrics(session.run_steps([graph.evaluate], forced_stages=forced_stages, touch=touch), graph)


def _train(session: Session, *, force: bool, touch: bool) -> tuple[Planner, Graph]:
    """Run every stage, and log the recall of the proposals."""
    forced_stages = list(session.build_graph().get_stages()) if force else []
    graph = session.build_graph(forced_stages=forced_stages)
    planner = session.run_steps([graph.recall, graph.evaluate], forced_stages=forced_stages, touch=touch)
    for line in graph.recall.format_summary(summarize_steps(planner, [graph.recall]).values):
        logger.info(line)
    return planner, graph


def _read_metrics(planner: Planner, graph: Graph) -> "Metrics":
    from rcnn.inference.metrics import read_metrics

    [path] = planner.states[graph.evaluate].paths
    return read_metrics(path, excluded_count=len(planner.workspace.splits.excluded))
