"""The checks and the cost estimate that precede a run, so that it does not fail hours later."""

import logging
import shutil
import timeit
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rcnn.datasets.summary import format_problem
from rcnn.datasets.types import Problem, Sample
from rcnn.datasets.validation import find_undecodable_images
from rcnn.engine.executor import Executor
from rcnn.engine.planner import Planner
from rcnn.engine.progress import format_bytes, format_duration
from rcnn.engine.step import SELECTED_SPLIT, ExternalInput, PerImageStep, Step
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.store.imported_sources import validate_imported_sources
from rcnn.store.stat_cache import StatCache

if TYPE_CHECKING:
    from rcnn.presets.base import Preset

logger = logging.getLogger(__name__)

# Shorter runs get no estimate, and no speed tips.
MIN_ESTIMATE_SECONDS = 60
MIN_TIPS_SECONDS = 600
_MAX_LISTED_IMAGES = 20


def run_preflight_checks(
    planner: Planner, pending_counts: Mapping[Step, int], executor: Executor, preset: "Preset"
) -> None:
    """Validate the steps that have artifacts to build, and log the cost of a long run."""
    workspace = planner.workspace
    steps = [step for step, count in pending_counts.items() if count]
    validate_imported_sources({name for step in steps for name in planner.states[step].record.code})
    has_objects = any(not item.crowd for sample in workspace.splits.train for item in sample.objects)
    if not has_objects and any(step.requires_objects for step in steps):
        raise RcnnError("The training images have no labeled objects. Check the labels with `rcnn data`.")
    for step in steps:
        step.validate(planner.get_settings(step))
    if splits := {step.split for step in steps if ExternalInput.IMAGES in step.external_inputs}:
        samples = workspace.get_samples(SELECTED_SPLIT if splits == {SELECTED_SPLIT} else "all")
        validate_images(samples, jobs=executor.jobs, stat_cache=workspace.stat_cache)

    gflop = 0.0
    byte_count = 0.0
    for step in steps:
        samples = workspace.get_samples(step.split)
        cost = step.estimate_cost(planner.get_settings(step), samples)
        pending_fraction = pending_counts[step] / len(samples) if isinstance(step, PerImageStep) else 1
        gflop += pending_fraction * cost.gflop
        byte_count += pending_fraction * cost.byte_count
    _log_estimate(gflop, byte_count, executor, preset.get_speed_tips(workspace.settings))


def validate_images(samples: Sequence[Sample], *, jobs: int, stat_cache: StatCache) -> None:
    """Decode every image, because the dataset loader reads only the headers."""

    def find_problem(sample: Sample) -> Problem | None:
        details = stat_cache.get_or_compute(
            "decoding errors",
            sample.path,
            lambda _: [problem.detail for problem in find_undecodable_images([sample])],
        )
        return Problem("Corrupt image", sample.name, details[0]) if details else None

    if problems := list(filter(None, thread_map(find_problem, samples, jobs))):
        lines = [f"Cannot read {len(problems)} of the images. Replace or remove:"]
        lines += [f"  {format_problem(problem)}" for problem in problems[:_MAX_LISTED_IMAGES]]
        if len(problems) > _MAX_LISTED_IMAGES:
            lines.append("  ... `rcnn data --check-all` lists all")
        raise RcnnError("\n".join(lines))


def _log_estimate(gflop: float, byte_count: float, executor: Executor, speed_tips: Sequence[str]) -> None:
    seconds = gflop / (executor.jobs * _measure_gflops())
    free_bytes = shutil.disk_usage(executor.store.root).free
    fits = byte_count < free_bytes
    if seconds < MIN_ESTIMATE_SECONDS and fits:
        return
    hardware = f"{executor.jobs} CPU {'core' if executor.jobs == 1 else 'cores'}"
    if executor.accelerators:
        hardware += f" (less with {' and '.join(executor.accelerators)})"
    logger.info(
        f"Estimate: about {format_duration(seconds)} on {hardware}, "
        f"and {format_bytes(byte_count)} of disk ({format_bytes(free_bytes)} free)."
    )
    if not fits:
        logger.warning("That may not fit. Free some disk, run `rcnn clean`, or choose another --cache.")
    if seconds >= MIN_TIPS_SECONDS or not fits:
        logger.info(f"To shorten it: {'; '.join(speed_tips)}. A stopped run resumes.")


def _measure_gflops() -> float:
    """Return the matrix multiplication speed of one core."""
    matrix = np.ones((512, 512), np.float32)
    with limit_blas_threads():
        seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
    return 2 * len(matrix) ** 3 / seconds / 1e9
