"""Assembling the model file from a finished run's artifacts."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from rcnn.config.schema import create_settings
from rcnn.engine.planner import Planner
from rcnn.engine.step import Graph, ModelParts, PerImageStep, Step, sort_topologically
from rcnn.files import digest_value
from rcnn.inference.model_file import (
    STORED_SETTINGS,
    ModelFile,
    read_model_file,
    shorten_digest,
    write_model_file,
)
from rcnn.stages.common.errors import RcnnError
from rcnn.store.hdf5 import read_attribute

logger = logging.getLogger(__name__)


def save_model(path: Path, planner: Planner, graph: Graph, preset_name: str) -> None:
    """Write the model that `graph.evaluate` has evaluated, unless `path` already holds it."""
    made_from = _digest_sources(planner, graph, preset_name)
    with suppress(RcnnError):
        if read_model_file(path).made_from == made_from:
            logger.info(f"{path} is up to date.")
            return
    write_model_file(path, assemble_model(planner, graph, preset_name))
    logger.info(f"Wrote {path}")


def assemble_model(planner: Planner, graph: Graph, preset_name: str) -> ModelFile:
    """Return the model that `graph.evaluate` has evaluated, as it would be read back from its file."""
    workspace = planner.workspace
    parts: ModelParts = {}
    backbone_sha256 = ""
    for step in _list_model_steps(graph):
        paths = planner.states[step].paths
        for part, arrays in step.export_model_parts(
            workspace.settings, paths, planner.get_input_paths(step)
        ).items():
            parts.setdefault(part, {}).update(
                {name: np.asarray(array, order="C") for name, array in arrays.items() if array.size}
            )
        if step.kind == "backbone":
            backbone_sha256 = read_attribute(paths[0], "checksum")
    return ModelFile(
        preset=preset_name,
        classes=workspace.dataset.classes,
        settings=create_settings(workspace.settings.select(*STORED_SETTINGS)),
        parts={part: arrays for part, arrays in parts.items() if arrays},
        backbone_sha256=backbone_sha256,
        made_from=_digest_sources(planner, graph, preset_name),
        training_image_digests=np.array(_list_training_digests(planner, graph), np.uint64),
    )


def _list_model_steps(graph: Graph) -> list[Step]:
    return sort_topologically(graph.evaluate.dependencies.values())


def _list_training_digests(planner: Planner, graph: Graph) -> list[int]:
    """Return the sorted `shorten_digest`s of the training split, and of what a kept network trained on."""
    workspace = planner.workspace
    digests = set(map(workspace.get_image_digest, workspace.splits.train))
    for step in _list_model_steps(graph):
        if step.pinned_key:
            digests |= workspace.history.load_image_digests(step.pinned_key)
    return sorted(map(shorten_digest, digests))


def _digest_sources(planner: Planner, graph: Graph, preset_name: str) -> str:
    """Return the digest of the artifacts and settings that the model is assembled from."""
    workspace = planner.workspace
    steps = [step for step in _list_model_steps(graph) if not isinstance(step, PerImageStep)]
    artifacts = {step.name: planner.states[step].artifacts[0] for step in steps}
    return digest_value(
        [
            preset_name,
            {name: artifact and artifact.digest for name, artifact in artifacts.items()},
            workspace.get_weights_digest(),
            workspace.settings.select(*STORED_SETTINGS),
            _list_training_digests(planner, graph),
        ]
    )
