"""Rendering the report. The page embeds its images and styles, runs no script and fetches nothing."""

from pathlib import Path

import jinja2

from rcnn.datasets.summary import escape_unprintable
from rcnn.engine.planner import Planner
from rcnn.engine.step import Graph
from rcnn.files import validate_writable, write_atomic
from rcnn.presets.base import Preset
from rcnn.reporting.report.evaluation_section import EvaluationSection
from rcnn.reporting.report.thumbnails import encode_thumbnail
from rcnn.reporting.report.training_section import get_training_variables
from rcnn.stages.common.errors import RcnnError

_SIGNATURE = b'<meta name="generator" content="rcnn report">'


def validate_report_destination(path: Path) -> None:
    """Raise RcnnError unless `path` is writable, and is new, empty or an earlier report."""
    validate_writable(path)
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(1000):
                raise RcnnError(f"{path} exists and is not a report, so it is not replaced. Give another -o.")


def write_report(path: Path, planner: Planner, graph: Graph, preset: Preset) -> None:
    """Write the report from the artifacts of a run that has finished `graph.evaluate`."""
    workspace = planner.workspace
    evaluation = EvaluationSection(
        workspace.splits.test,
        workspace.dataset.classes,
        evaluation_path=planner.states[graph.evaluate].paths[0],
        proposal_paths=planner.states[graph.recall.dependencies["test"]].paths,
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(data_uri=encode_thumbnail, printable=escape_unprintable)
    page = environment.get_template("page.html").render(
        dataset=Path(str(workspace.settings.data.path)).resolve().name,
        preset=preset.name,
        backbone=workspace.settings.backbone.name,
        splits=workspace.splits,
        **get_training_variables(planner, graph, preset),
        **evaluation.get_variables(),
    )
    validate_report_destination(path)
    write_atomic(path, page.encode(errors="backslashreplace"))
