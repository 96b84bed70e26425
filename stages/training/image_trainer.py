"""The `Trainer` of heads on whole images, together with the trainable blocks of the backbone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rcnn.stages.training.image_batches import ImageBatch, ImageBatches
from rcnn.stages.training.monitor import TrainingResult
from rcnn.stages.training.randomness import RandomStream, create_generator
from rcnn.stages.training.trainer import Trainer


class ImageTrainer(Trainer):
    """Minimizes `compute_loss(batch, rng)` over the parameters of `parts` and of the backbone."""

    def __init__(
        self,
        parts: Mapping[str, Mapping[str, nn.Parameter]],
        compute_loss: Callable[[ImageBatch, np.random.Generator], torch.Tensor],
        batches: ImageBatches,
        *,
        pretrained_layers: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """All layers of `parts` but the `pretrained_layers` learn `new_layer_rate` times as fast.

        `options` are those of `Trainer`.
        """
        settings = batches.settings
        self._parts = {"backbone": batches.backbone_parameters, **parts}
        parameters = {}
        rate_factors = {}
        for part, part_parameters in self._parts.items():
            for key, parameter in part_parameters.items():
                parameters[f"{part}.{key}"] = parameter
                if part in parts and not key.startswith(tuple(pretrained_layers)):
                    rate_factors[f"{part}.{key}"] = settings.new_layer_rate

        def compute_step_loss(step: int, _: slice) -> torch.Tensor:
            return compute_loss(batches[step], create_generator(settings.seed, RandomStream.BATCH, step))

        super().__init__(parameters, compute_step_loss, settings, rate_factors=rate_factors, **options)

    def get_result(self) -> TrainingResult:
        """Return the current weights by part. "backbone" is empty when training on stored maps."""
        weights = self.get_weights()
        parts = {part: {key: weights[f"{part}.{key}"] for key in keys} for part, keys in self._parts.items()}
        return TrainingResult(parts, np.array(self.losses))
