"""How a caller observes a training run, and stores its checkpoints."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class TrainingMonitor:
    """Callbacks of a `Trainer`. The defaults train without checkpoints or progress reports."""

    def load_checkpoint(self) -> Mapping[str, np.ndarray] | None:
        """Return the arrays of the last `save_checkpoint` of an identical run, or None to start at step 0."""
        return None

    def is_checkpoint_due(self) -> bool:
        """Return whether to save a checkpoint. Called before every step."""
        return False

    def save_checkpoint(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Store `arrays`, which the next step overwrites. Their keys contain no slash."""

    def report_progress(self, losses: Sequence[float], step_count: int) -> None:
        """Receive the losses of all finished steps: at the start or resumption, and after every step."""


class TrainingResult(NamedTuple):
    """The trained arrays by part and name, and the float64 `(steps,)` losses."""

    parts: dict[str, dict[str, np.ndarray]]
    losses: np.ndarray
