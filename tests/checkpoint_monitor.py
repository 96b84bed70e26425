"""A `TrainingMonitor` that keeps a checkpoint in memory."""

import numpy as np

from rcnn.stages.training.monitor import TrainingMonitor


class CheckpointMonitor(TrainingMonitor):
    """Saves a checkpoint after `save_step` steps, from which the next run with this monitor resumes."""

    def __init__(self, save_step):
        self.save_step = save_step
        self.checkpoint = None
        self.reported_steps = []

    def load_checkpoint(self):
        return self.checkpoint

    def is_checkpoint_due(self):
        return self.checkpoint is None and self.reported_steps[-1] == self.save_step

    def save_checkpoint(self, arrays):
        self.checkpoint = {key: array.copy() for key, array in arrays.items()}

    def report_progress(self, losses, step_count):
        self.reported_steps.append(len(losses))


def assert_results_identical(actual, expected):
    """Assert that two `TrainingResult`s are equal bit for bit."""
    np.testing.assert_equal(actual._asdict(), expected._asdict())
