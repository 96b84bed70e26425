"""Fine-tuning, compared with a plain PyTorch loop with the same frozen layers, learning rates and batches.

The two have different random numbers for dropout and the softmax layer, so their losses differ like those of
two seeds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.finetune import CropSource, finetune_network
from rcnn.stages.training.monitor import TrainingMonitor
from rcnn.store.hdf5 import read_arrays
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.peers.finetune import load_training_images, setup_pytorch_loop
from scripts.bench.results import API_NAME, Comparison, compare_with_peers
from scripts.bench.timer import Timer
from scripts.bench.workload import Workload

IMAGE_COUNT = 20
STEP_COUNT = 5
LOSS_TOLERANCE = 0.05


@dataclass(frozen=True)
class _TimingMonitor(TrainingMonitor):
    """Restricts `timer` to the training steps: the peer's time also excludes building the model."""

    timer: Timer

    def report_progress(self, losses: Sequence[float], step_count: int) -> None:
        if not losses:
            self.timer.start()
        elif len(losses) == step_count:
            self.timer.stop()


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    step_count = STEP_COUNT * scale
    spec = inputs.create_subset_spec(IMAGE_COUNT * scale).with_settings({"finetune.steps": step_count})
    workload = spec.create_workload("finetune")
    api = measure_function(API_NAME, setup_rcnn, workload)
    peer = measure_function("PyTorch", setup_pytorch_loop, workload)
    commands = spec.measure_stage_commands("finetune")

    stored_losses = read_arrays(spec.build_artifacts("finetune")[0])["losses"]
    loss_curves = api.result, stored_losses, stored_losses, peer.result
    final_losses = [np.mean(losses[step_count * 2 // 3 :]) for losses in loss_curves]
    is_loss_low = final_losses[0] <= (1 + LOSS_TOLERANCE) * final_losses[-1]
    rows = compare_with_peers(
        [api, *commands],
        [(peer, 2)],
        results=[
            f"loss {losses[0]:.3f} at the first step, {final_loss:.3f} in the last third"
            for losses, final_loss in zip(loss_curves, final_losses, strict=True)
        ],
        targets={f"loss within {LOSS_TOLERANCE:.0%}": is_loss_low},
    )
    yield Comparison(f"Fine-tuning conv3 to fc7, {step_count} steps on {len(workload.samples)} images", rows)


def setup_rcnn(workload: Workload) -> Callable[[], np.ndarray]:
    settings = workload.settings
    images = [
        CropSource(boxes, truth, lambda image=image: image)
        for image, boxes, truth in load_training_images(workload)
    ]
    finetune = partial(
        finetune_network,
        images,
        load_weights(settings.backbone),
        backbone=settings.backbone,
        warp=settings.warp,
        class_count=len(workload.classes),
        jobs=workload.jobs,
    )
    finetune(replace(settings.finetune, steps=1, positives=1, background=1))
    return lambda: finetune(settings.finetune, monitor=_TimingMonitor(workload.timer)).losses
