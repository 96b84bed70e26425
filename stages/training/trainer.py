"""The training loop of all networks: `torch.optim` with a learning rate schedule, and exact resumption."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from rcnn.stages.common.device_batches import AdaptiveBatchSize
from rcnn.stages.common.devices import as_array, configure_torch, limit_torch_threads
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import FinetuneSettings
from rcnn.stages.common.threads import limit_blas_threads
from rcnn.stages.training.monitor import TrainingMonitor

# Biases and other vectors learn this many times as fast, and have no weight decay.
BIAS_RATE_FACTOR = 2.0
RATE_DECAY = 0.1
MAX_DECAY_PERIOD = 20_000
WARMUP_STEPS = 50


def compute_rate_schedule(step: int, settings: FinetuneSettings) -> float:
    """Return the learning rate of the 0-based `step`, relative to `settings.rate`.

    SGD has a step decay. AdamW has a linear warm-up, and a linear decay unless `decay_every` is set.
    """
    step_count = settings.steps or 1
    warmup = min(1, (step + 1) / WARMUP_STEPS) if settings.optimiser == "adamw" else 1
    if settings.optimiser == "adamw" and settings.decay_every is None:
        return warmup * max(0, 1 - step / step_count)
    decay_period = settings.decay_every or min(math.ceil(0.75 * step_count), MAX_DECAY_PERIOD)
    return warmup * RATE_DECAY ** (step // decay_period)


def create_optimizer(
    parameters: Mapping[str, nn.Parameter], rate_factors: Mapping[str, float], settings: FinetuneSettings
) -> torch.optim.Optimizer:
    """Return SGD or AdamW. A parameter's rate is `settings.rate` times any entry in `rate_factors`."""
    grouped_parameters = defaultdict(list)
    for key, parameter in parameters.items():
        rate = settings.rate * rate_factors.get(key, 1)
        if parameter.ndim > 1:
            grouped_parameters[rate, settings.weight_decay].append(parameter)
        else:
            grouped_parameters[BIAS_RATE_FACTOR * rate, 0.0].append(parameter)
    groups = [
        {"params": members, "lr": rate, "weight_decay": weight_decay}
        for (rate, weight_decay), members in grouped_parameters.items()
    ]
    if settings.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)


@dataclass
class Trainer:
    """Minimizes `compute_loss(step, examples)`, the mean loss of a slice of that step's batch.

    The slice covers all `batch_size` examples unless the device runs out of memory. The loss must depend
    only on these two arguments and the parameters: a run then resumes from a checkpoint bit for bit.

    Training resumes from the checkpoint of `monitor`, if it has one. `settings.steps` must be resolved.
    PyTorch has `jobs` threads, or `loss_jobs` for the forward and backward passes, whose rounding depends on
    the thread count. Error messages name the settings `section`.
    """

    parameters: Mapping[str, nn.Parameter]
    compute_loss: Callable[[int, slice], Tensor]
    settings: FinetuneSettings
    _: KW_ONLY
    rate_factors: Mapping[str, float]
    batch_size: int = 1
    jobs: int = 1
    loss_jobs: int | None = None
    monitor: TrainingMonitor | None = None
    section: str = "finetune"

    def __post_init__(self) -> None:
        self.losses: list[float] = []
        # Arrays of the caller that checkpoints preserve.
        self.extra_state: dict[str, np.ndarray] = {}
        self._step_count = self.settings.steps or 0
        self._micro_batch_size = AdaptiveBatchSize(self.batch_size)
        self._monitor = self.monitor or TrainingMonitor()
        self._device = next(iter(self.parameters.values())).device
        self._optimizer = create_optimizer(self.parameters, self.rate_factors, self.settings)
        with limit_torch_threads(1):
            for parameter in self.parameters.values():
                parameter.data = parameter.data.clone()  # It may share memory with the caller's arrays.
            if checkpoint := self._monitor.load_checkpoint():
                self._restore(checkpoint)
        for group in self._optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        schedule = partial(compute_rate_schedule, settings=self.settings)
        self._scheduler = LambdaLR(self._optimizer, schedule, last_epoch=len(self.losses) - 1)
        self._monitor.report_progress(self.losses, self._step_count)

    def train(self, *, stop_step: int | None = None) -> None:
        """Train until `stop_step` steps are finished: by default, all. Raises `RcnnError` on divergence."""
        while len(self.losses) < (self._step_count if stop_step is None else stop_step):
            if self._monitor.is_checkpoint_due():
                self._monitor.save_checkpoint(self.create_checkpoint())
            self.run_step()
            self._monitor.report_progress(self.losses, self._step_count)

    def run_step(self) -> None:
        """Update the parameters from the next batch, and append its loss to `losses`."""
        step = len(self.losses)
        with limit_blas_threads(), configure_torch(self._device, jobs=self.loss_jobs or self.jobs):
            compute_gradients = partial(self._compute_gradients, step)
            micro_batches = self._micro_batch_size.map(compute_gradients, 0, self.batch_size)
            loss, *gradients = reduce(lambda total, term: list(map(torch.add, total, term)), micro_batches)
            if not loss.isfinite():
                raise self._create_divergence_error(f"the loss is {loss.item()} at step {step + 1}")
            for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
                parameter.grad = _match_layout(gradient, parameter)
            with limit_torch_threads(self.jobs):
                self._optimizer.step()
        self._optimizer.zero_grad()
        self._scheduler.step()
        self.losses.append(loss.item())

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the parameters by key. The next step may overwrite the arrays."""
        weights = {key: as_array(parameter) for key, parameter in self.parameters.items()}
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._create_divergence_error(f"the weights are not finite after step {len(self.losses)}")
        return weights

    def create_checkpoint(self) -> dict[str, np.ndarray]:
        """Return the weights, the optimizer state, `extra_state` and `losses`, valid until the next step."""
        checkpoint = self.get_weights()
        for key, parameter in self.parameters.items():
            for name, tensor in self._optimizer.state[parameter].items():
                checkpoint[f"{key}:{name}"] = as_array(tensor)
        checkpoint |= {f"extra:{name}": array for name, array in self.extra_state.items()}
        return checkpoint | {"losses": np.array(self.losses)}

    def _restore(self, checkpoint: Mapping[str, np.ndarray]) -> None:
        self.losses = checkpoint["losses"].tolist()
        for checkpoint_key, array in checkpoint.items():
            key, _, name = checkpoint_key.partition(":")
            if key == "extra":
                self.extra_state[name] = array
            elif key in self.parameters:
                parameter = self.parameters[key]
                tensor = torch.tensor(array, device=self._device)
                if not name:
                    parameter.data.copy_(tensor)
                else:
                    self._optimizer.state[parameter][name] = _match_layout(tensor, parameter)

    def _compute_gradients(self, step: int, examples: slice) -> list[Tensor]:
        """Return the contribution of `examples` to the step's loss, followed by those to the gradients.

        Unlike `backward`, this leaves no partial sums behind if the device runs out of memory.
        """
        loss = self.compute_loss(step, examples) * ((examples.stop - examples.start) / self.batch_size)
        parameters = list(self.parameters.values())
        return [loss.detach(), *torch.autograd.grad(loss, parameters, materialize_grads=True)]

    def _create_divergence_error(self, symptom: str) -> RcnnError:
        rate = self.settings.rate
        return RcnnError(
            f"Training diverged: {symptom}. Lower {self.section}.rate from {rate:g}, say to {rate / 5:g}."
        )


def _match_layout(tensor: Tensor, parameter: nn.Parameter) -> Tensor:
    """Return `tensor` with the strides of `parameter`: fused optimizers pair elements by memory offset."""
    if not tensor.ndim or tensor.stride() == parameter.stride():  # A scalar is an optimizer's step count.
        return tensor
    return torch.empty_like(parameter).copy_(tensor)
