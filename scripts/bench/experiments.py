"""One experiment on the CPU, expressed for the Python API, the command line and make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rcnn import Experiment
from rcnn.engine.options import ExperimentOptions
from rcnn.engine.session import Session
from rcnn.engine.step import Step
from scripts.bench.measure import MAKE, RCNN, measure_command
from scripts.bench.results import Measurement
from scripts.bench.workload import Workload


@dataclass(frozen=True, kw_only=True)
class ExperimentSpec:
    """The arguments of an `Experiment`. `str` of a value in `settings` must be valid for `--set`."""

    data: Path
    settings: Mapping[str, object]
    cache: Path
    jobs: int

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        """Return a copy with `settings` added."""
        return replace(self, settings={**self.settings, **settings})

    def create_experiment(self) -> Experiment:
        """Return the experiment of the default preset."""
        return Experiment(**self._get_arguments())

    def open_session(self) -> Session:
        """Return the engine's view of the experiment, which runs single steps."""
        return Session(ExperimentOptions(**self._get_arguments()))

    def create_workload(self, *step_names: str) -> Workload:
        """Build the dependencies of steps of one kind, and return their concatenated samples and inputs."""
        with self.open_session() as session:
            steps = find_steps(session, step_names)
            dependencies = [dependency for step in steps for dependency in step.dependencies.values()]
            states = session.run_steps(dependencies).states if dependencies else {}
        workspace = session.workspace
        return Workload(
            jobs=self.jobs,
            settings=workspace.settings,
            samples=[sample for step in steps for sample in workspace.get_samples(step.split)],
            classes=workspace.dataset.classes,
            inputs={
                name: [path for step in steps for path in states[step.dependencies[name]].paths]
                for name in steps[0].dependencies
            },
        )

    def build_artifacts(self, *step_names: str) -> list[str]:
        """Bring the steps up to date, and return the paths of their artifacts."""
        with self.open_session() as session:
            steps = find_steps(session, step_names)
            states = session.run_steps(steps).states
        return [path for step in steps for path in states[step].paths]

    def create_cli_command(self, subcommand: str, *options: object) -> list[object]:
        """Return the arguments of `rcnn SUBCOMMAND` for this experiment."""
        paths = "--data", self.data, "--cache", self.cache
        hardware = "--device", "cpu", "--jobs", self.jobs
        settings = [f"--set={assignment}" for assignment in self._format_assignments()]
        return [RCNN, subcommand, *paths, *hardware, *options, *settings]

    def create_make_command(self, target: str, *variables: str) -> list[object]:
        """Return the arguments of `make TARGET` for this experiment."""
        paths = f"DATA={self.data}", f"CACHE={self.cache}"
        hardware = "DEVICE=cpu", f"JOBS={self.jobs}"
        return [*MAKE, target, *paths, *hardware, *variables, f"SET={' '.join(self._format_assignments())}"]

    def measure_stage_commands(self, stage: str) -> list[Measurement]:
        """Rerun `stage` with `rcnn` and with make. Its dependencies must be up to date."""
        return [
            measure_command(f"`rcnn {stage}`", self.create_cli_command(stage, "--force")),
            measure_command(f"`make {stage}`", self.create_make_command(stage, "FORCE=1")),
        ]

    def _get_arguments(self) -> dict[str, Any]:
        settings = {key: str(value) for key, value in self.settings.items()}
        return vars(self) | {"settings": settings, "device": "cpu", "use_project_file": False}

    def _format_assignments(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items()]


def find_steps(session: Session, names: Sequence[str]) -> list[Step]:
    """Return the steps with these names, from one graph of `session`."""
    stages = session.build_graph().get_stages()
    steps_by_name = {step.name: step for steps in stages.values() for step in steps}
    return [steps_by_name[name] for name in names]
