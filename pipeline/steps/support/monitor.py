"""Connecting a network's training to the step's checkpoint, progress bar and artifact."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from rcnn.engine.context import StepContext
from rcnn.stages.training.monitor import TrainingMonitor, TrainingResult
from rcnn.store.hdf5 import encode_hdf5, read_arrays

CHECKPOINT_INTERVAL_SECONDS = 60.0
# The displayed loss is the mean of this many steps.
LOSS_WINDOW = 20


class StepMonitor(TrainingMonitor):
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._checkpoint_time = time.monotonic()

    def load_checkpoint(self) -> Mapping[str, np.ndarray] | None:
        path = self._context.checkpoint.find_path()
        return read_arrays(path) if path else None

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS

    def save_checkpoint(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._context.checkpoint.save(encode_hdf5(arrays))
        self._checkpoint_time = time.monotonic()

    def report_progress(self, losses: Sequence[float], step_count: int) -> None:
        progress = self._context.progress
        if not progress.total:
            progress.total = step_count
            progress.n = progress.last_print_n = progress.initial = len(losses)
        if len(losses):
            progress.set_postfix_str(f"loss {np.mean(losses[-LOSS_WINDOW:]):.3f}", refresh=False)
            progress.update(len(losses) - progress.n)


def encode_training_result(result: TrainingResult, context: StepContext) -> bytes:
    """Return the artifact of a training run: one group per part, `losses`, and their summary."""
    losses = result.losses
    summary = {"steps": len(losses), "first_loss": losses[0], "last_loss": losses[-LOSS_WINDOW:].mean()}
    return encode_hdf5({**result.parts, "losses": losses}, summary=summary, classes=context.classes)
