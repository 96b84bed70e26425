"""The random streams of training. They are numpy's, so they are the same on every device."""

from enum import IntEnum

import numpy as np
import torch

from rcnn.stages.common.devices import as_tensor


class RandomStream(IntEnum):
    """The independent uses of one seed."""

    INITIALIZATION = 1
    BATCH = 2
    DROPOUT = 3
    IMAGE_ORDER = 4


def create_generator(seed: int, stream: RandomStream, step: int = 0, offset: int = 0) -> np.random.Generator:
    """Return a generator that is independent of earlier steps, so a checkpoint needs no random state."""
    return np.random.default_rng([seed, stream, step, offset])


def apply_dropout(features: torch.Tensor, *, probability: float, rng: np.random.Generator) -> torch.Tensor:
    """Zero every feature with `probability`, and rescale the others to preserve the mean."""
    is_kept = rng.random(features.shape, np.float32) >= probability
    return features * as_tensor(is_kept, features.device) / (1 - probability)
