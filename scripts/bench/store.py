"""`rcnn status` on as many generated images and placeholder artifacts as a full-size experiment has."""

import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from rcnn.engine.planner import Planner
from rcnn.engine.step import sort_topologically
from rcnn.files import SETTLED_SECONDS
from rcnn.store.locks import register_job
from scripts.bench.experiments import ExperimentSpec
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_command
from scripts.bench.results import Comparison, Row
from scripts.bench.synthetic import IMAGE_SIZE, format_image_name, write_coco_labels, write_voc_labels

IMAGE_COUNT = 100_000
MAX_SECONDS = 15
MAX_PEAK_BYTES = 1e9
REPEAT_COUNT = 3


def run_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    for format_name, write_labels in ("VOC", write_voc_labels), ("COCO", write_coco_labels):
        directory = inputs.directory / f"store-{format_name}-{IMAGE_COUNT}"
        spec = ExperimentSpec(
            data=directory / "data", settings={}, cache=directory / "cache", jobs=inputs.jobs
        )
        if not (marker_path := directory / "written").exists():
            _write_images(spec.data / "images")
            write_labels(spec.data, IMAGE_COUNT)
            marker_path.touch()
        title = f"`rcnn status`, {IMAGE_COUNT:,} images, {format_name} labels"
        yield Comparison(title, [_measure_unchanged(spec), _measure_after_label_change(spec)])


def _measure_unchanged(spec: ExperimentSpec) -> Row:
    box_count = _publish_placeholders(spec)
    command = spec.create_cli_command("status", "--json")
    measurement = measure_command("nothing changed", command, repeat_count=REPEAT_COUNT)
    states = {stage["state"] for stage in json.loads(measurement.result)["stages"]}
    file_counts = [len(file_names) for _, _, file_names in os.walk(spec.cache)]
    return Row(
        measurement,
        role="command",
        result=f"{box_count:,} boxes; {sum(file_counts):,} files, at most {max(file_counts):,} per directory",
        targets={
            f"{MAX_SECONDS} s": measurement.seconds <= MAX_SECONDS,
            f"{MAX_PEAK_BYTES / 1e9:g} GB": measurement.peak_bytes < MAX_PEAK_BYTES,
            "all fresh": states == {"fresh"},
        },
    )


def _measure_after_label_change(spec: ExperimentSpec) -> Row:
    next(path for path in spec.data.rglob("*") if path.suffix in (".xml", ".json")).touch()
    time.sleep(SETTLED_SECONDS)
    measurement = measure_command("one label file saved", spec.create_cli_command("status"))
    return Row(measurement, result="reloads all labels")


def _publish_placeholders(spec: ExperimentSpec) -> int:
    """Publish a few bytes under every artifact key of `spec`, and return the dataset's number of boxes."""
    with spec.open_session() as session:
        workspace = session.workspace
        planner = Planner(workspace)
        with register_job(workspace.history) as scratch_directory:
            for step in sort_topologically([session.build_graph().evaluate]):
                state = planner.plan_step(step)
                state.artifacts = [
                    artifact or workspace.store.publish(step.kind, key, key.encode(), scratch_directory)
                    for artifact, key in zip(state.artifacts, state.record.keys, strict=True)
                ]
                workspace.history.mark_finished(step.name, state.record)
        time.sleep(SETTLED_SECONDS)
    return sum(len(sample.objects) for sample in workspace.dataset.samples)


def _write_images(directory: Path) -> None:
    """Write blank JPEGs with distinct trailing bytes, so that no two share their artifacts."""
    directory.mkdir(parents=True, exist_ok=True)
    buffer = io.BytesIO()
    Image.new("L", IMAGE_SIZE).save(buffer, "JPEG", optimize=True)
    for index in range(IMAGE_COUNT):
        (directory / format_image_name(index)).write_bytes(buffer.getvalue() + str(index).encode())
