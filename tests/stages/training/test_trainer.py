import numpy as np
import pytest
import torch
from checkpoint_monitor import CheckpointMonitor
from torch import nn

from rcnn.stages.common.settings import FinetuneSettings
from rcnn.stages.training.trainer import Trainer, compute_rate_schedule

ADAMW = FinetuneSettings(steps=80, optimiser="adamw", rate=0.05, weight_decay=0.1)
SGD = FinetuneSettings(steps=80, rate=0.01, weight_decay=0.1, decay_every=15)


def create_parameter():
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((3, 4, 2, 2), np.float32))
    return nn.Parameter(values.contiguous(memory_format=torch.channels_last))


def compute_loss(parameter, step):
    return (parameter.flatten() - torch.arange(48) / (step + 1)).square().sum()


def train(settings, monitor):
    parameter = create_parameter()
    trainer = Trainer(
        {"weight": parameter},
        lambda step, _: compute_loss(parameter, step),
        settings,
        rate_factors={},
        monitor=monitor,
    )
    trainer.train(stop_step=20)
    return trainer.get_weights()["weight"]


@pytest.mark.parametrize("settings", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("save_step", [0, 10])
def test_trainer_matches_an_unfused_loop_and_resumes_exactly(settings, save_step):
    expected = create_parameter()
    if settings.optimiser == "sgd":
        optimizer = torch.optim.SGD([expected], momentum=0.9, weight_decay=0.1)
    else:
        optimizer = torch.optim.AdamW([expected], weight_decay=0.1)
    for step in range(20):
        optimizer.param_groups[0]["lr"] = settings.rate * compute_rate_schedule(step, settings)
        optimizer.zero_grad()
        compute_loss(expected, step).backward()
        optimizer.step()

    monitor = CheckpointMonitor(save_step)
    actual = train(settings, monitor)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    assert np.array_equal(train(settings, monitor), actual)
    assert monitor.reported_steps == [*range(21), *range(save_step, 21)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (ADAMW, {0: 1 / 50, 49: 31 / 80, 60: 1 / 4, 79: 1 / 80}),
        (FinetuneSettings(steps=400), {0: 1, 299: 1, 300: 0.1, 399: 0.1}),
        (FinetuneSettings(steps=70_000), {19_999: 1, 20_000: 0.1, 69_999: 0.001}),
        (FinetuneSettings(steps=400, decay_every=10), {9: 1, 10: 0.1}),
    ],
)
def test_compute_rate_schedule_warms_up_and_decays(settings, expected):
    assert {step: compute_rate_schedule(step, settings) for step in expected} == pytest.approx(expected)
