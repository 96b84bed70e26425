"""Resumption, divergence and the calibration images of the steps that train a network."""

from pathlib import Path

import pytest
from experiments import FINETUNE_OPTIONS, FOUR_STEP_OPTIONS
from PIL import Image, ImageOps

from rcnn.datasets.calibration_split import select_calibration_indices
from rcnn.datasets.loader import load_dataset
from rcnn.stages.fast_rcnn import FastRcnnHead
from rcnn.stages.ops import calibration
from rcnn.stages.training.trainer import Trainer

CALIBRATION_EVENT = "calibration"


def split_training_names(project):
    """Return the names of the calibration images, and those of the other training images."""
    samples = [sample for sample in load_dataset(project.data_directory).samples if "train" in sample.splits]
    calibration_names = {samples[index].path.stem for index in select_calibration_indices(samples)}
    assert len(calibration_names) == 4
    return calibration_names, {sample.path.stem for sample in samples} - calibration_names


def run_and_get_digest(project, stage, *options):
    """Return the content digest of the stage's artifact."""
    return Path(project.run_json(stage, *options)["artifact"]).stem.partition("-")[2]


@pytest.fixture
def head_events(shared_project, monkeypatch):
    """The names of the images that a Fast R-CNN head trains on, and each `CALIBRATION_EVENT`, in order."""
    # The y coordinates of its boxes identify an image, whether or not it is mirrored.
    names = [path.stem for path in shared_project.list_annotation_paths("train*")]
    names_by_boxes = {tuple(shared_project.read_ground_truth(name)[1][:, 1::2].flat): name for name in names}
    assert len(names_by_boxes) == len(names)
    events = []

    def record_batch(head, batch, random, compute_loss=FastRcnnHead.compute_loss):
        events.extend(names_by_boxes[tuple(image.ground_truth.boxes[:, 1::2].flat)] for _, image in batch)
        return compute_loss(head, batch, random)

    def record_calibration(*arguments, fit_sigmoids=calibration.fit_sigmoids):
        events.append(CALIBRATION_EVENT)
        return fit_sigmoids(*arguments)

    monkeypatch.setattr(FastRcnnHead, "compute_loss", record_batch)
    monkeypatch.setattr(calibration, "fit_sigmoids", record_calibration)
    return events


@pytest.mark.parametrize("frozen_block_count", [4, 5])
@pytest.mark.usefixtures("narrow_fc_layers")
def test_classic_finetuning_is_independent_of_the_calibration_images(project, frozen_block_count):
    def invert_images(names):
        for path in map(project.get_image_path, names):
            ImageOps.invert(Image.open(path)).save(path)

    # Enough examples that every image which can be sampled is.
    options = (
        *FINETUNE_OPTIONS,
        "finetune.steps=1",
        "finetune.background=128",
        f"finetune.frozen={frozen_block_count}",
    )
    calibration_names, other_names = split_training_names(project)
    expected = run_and_get_digest(project, "finetune", *options)
    invert_images(calibration_names)
    assert project.get_status(*options)["finetune"][0] == "stale"
    assert run_and_get_digest(project, "finetune", *options) == expected
    invert_images([min(other_names)])
    assert run_and_get_digest(project, "finetune", *options) != expected


def test_step_2_never_trains_on_the_calibration_images_and_step_4_only_after_calibration(
    shared_project, head_events
):
    calibration_names, other_names = split_training_names(shared_project)
    # The last quarter of the steps is one whole epoch.
    options = *FOUR_STEP_OPTIONS, "finetune.steps=48", "finetune.frozen=4", "features.size=64"
    shared_project.run("finetune", *options)
    assert set(head_events) == other_names

    head_events.clear()
    shared_project.run("finetune2", *options)
    calibration_index = head_events.index(CALIBRATION_EVENT)
    assert set(head_events[:calibration_index]) == other_names
    assert set(head_events[calibration_index + 1 :]) == other_names | calibration_names


@pytest.mark.parametrize(
    ("stage", "options", "interrupted_step", "step_count"),
    [
        ("rpn", FOUR_STEP_OPTIONS, 2, 3),
        ("finetune", FOUR_STEP_OPTIONS, 2, 3),
        # The scores are calibrated before the step with the index 6.
        *(
            ("finetune", ("--preset", "fast", "--set", "finetune.steps=8", "heads.width=16"), step, 8)
            for step in (5, 6, 7)
        ),
    ],
    ids=["step 1", "step 2", "before calibration", "at calibration", "after calibration"],
)
def test_interrupted_training_resumes_to_the_same_bytes(
    shared_project, tmp_path, monkeypatch, stage, options, interrupted_step, step_count
):
    if options == FOUR_STEP_OPTIONS and stage == "finetune":
        shared_project.run("rpn", *options)
    expected = run_and_get_digest(shared_project.copy(tmp_path / "uninterrupted"), stage, *options)
    started_steps = []

    def interrupt_once(trainer, run_step=Trainer.run_step):
        started_steps.append(len(trainer.losses))
        if len(started_steps) == interrupted_step + 1:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr("rcnn.steps.support.monitor.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Trainer, "run_step", interrupt_once)
    shared_project.run(stage, *options, ok=False)
    assert run_and_get_digest(shared_project, stage, *options) == expected
    assert started_steps == [*range(interrupted_step + 1), *range(interrupted_step, step_count)]


@pytest.mark.usefixtures("narrow_fc_layers")
def test_diverging_loss_stops_with_advice_and_publishes_nothing(project):
    stderr = project.run(
        "train", *FINETUNE_OPTIONS, "finetune.steps=9", "finetune.rate=1e12", ok=False
    ).stderr
    assert "Lower finetune.rate" in stderr
    assert not project.list_artifacts("finetune")
    assert not project.list_artifacts("checkpoint")
