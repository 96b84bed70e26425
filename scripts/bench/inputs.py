"""The benchmarks' datasets and weights. They persist in a work directory with a cache, so reruns are fast."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from rcnn.datasets.loader import load_dataset
from rcnn.datasets.types import Sample
from rcnn.engine.hardware import resolve_jobs
from rcnn.files import digest_value
from rcnn.stages.backbones.layers import FC_WIDTH, compute_alexnet_pool5_length, list_layers
from rcnn.stages.backbones.weights import initialize_kaiming, load_weights
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from scripts.bench.experiments import ExperimentSpec
from scripts.bench.measure import measure_command

# A quarter of the default, which limits the peers' runs to minutes.
PROPOSAL_LIMIT = 500


class Inputs:
    """Creates experiments on subsets of the VOC dataset `data`, in the work directory `directory`."""

    def __init__(self, data: Path, *, weights_path: Path, directory: Path) -> None:
        if not (data / "Annotations").is_dir():
            raise RcnnError(f"There is no VOC dataset at {data}. Give one with --data (DATA= with make).")
        if not weights_path.is_file():
            raise RcnnError(f"There is no file {weights_path}. Give AlexNet's weights with --weights.")
        self.data = data.resolve()
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.jobs = resolve_jobs(None)
        self.samples = _select_samples(self.data)
        self.weights_path = self.directory / "alexnet.safetensors"
        self.random_layers = _write_complete_weights(weights_path, self.weights_path)

    def create_full_spec(self) -> ExperimentSpec:
        """Return an experiment on the whole dataset, without fine-tuning."""
        settings = {
            "backbone.weights": self.weights_path,
            "proposals.limit": PROPOSAL_LIMIT,
            "finetune.steps": 0,
        }
        return ExperimentSpec(
            data=self.data, settings=settings, cache=self.directory / "cache", jobs=self.jobs
        )

    def create_subset_spec(self, train_count: int, *, test_count: int = 1) -> ExperimentSpec:
        """Return an experiment that trains on the first `train_count` samples, and evaluates on the next."""
        total_count = train_count + test_count
        if total_count > len(self.samples):
            raise RcnnError(
                f"This benchmark needs {total_count} images with objects in val outside minival, "
                f"but {self.data} has {len(self.samples)}. Try --size small, or another --data."
            )
        return self.create_spec(self.samples[:train_count], self.samples[train_count:total_count])

    def create_spec(self, train_samples: Sequence[Sample], test_samples: Sequence[Sample]) -> ExperimentSpec:
        """Return an experiment on a copy of these samples, as the splits train and val."""
        paths = [str(sample.path) for sample in (*train_samples, *test_samples)]
        directory = self.directory / f"voc-{len(paths)}-{digest_value(paths)[:8]}"
        # This file is written last.
        if not (directory / "ImageSets" / "Main" / "val.txt").exists():
            self._copy_split("train", train_samples, directory)
            self._copy_split("val", test_samples, directory)
        return replace(self.create_full_spec(), data=directory)

    def train_small_model(self) -> Path:
        """Train a model with the default architecture on few proposals, and return its path."""
        spec = self.create_subset_spec(20).with_settings({"proposals.limit": 50})
        model_path = self.directory / "model.rcnn"
        measure_command("Training a small model", spec.create_cli_command("train", "--output", model_path))
        return model_path

    def _copy_split(self, split: str, samples: Sequence[Sample], directory: Path) -> None:
        for subdirectory in "JPEGImages", "Annotations", "ImageSets/Main":
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            annotation_path = Path("Annotations", f"{sample.path.stem}.xml")
            shutil.copyfile(sample.path, directory / "JPEGImages" / sample.path.name)
            shutil.copyfile(self.data / annotation_path, directory / annotation_path)
        names = [sample.path.stem for sample in samples]
        (directory / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(names))


def _write_complete_weights(source_path: Path, output_path: Path) -> list[str]:
    """Write AlexNet's weights up to fc7, and return the names of the randomly initialized layers."""
    # This imports torch, which would add to the peak memory of every process that imports this module.
    from rcnn.stages.finetune import FC_INIT_GAIN

    weights = load_weights(BackboneSettings(weights=str(source_path)))
    input_lengths = {"fc6": compute_alexnet_pool5_length(WarpSettings().size), "fc7": FC_WIDTH}
    missing_layers = [layer for layer in input_lengths if layer not in list_layers(weights)]
    random = np.random.default_rng(0)
    for layer in missing_layers:
        shape = FC_WIDTH, input_lengths[layer]
        weights = weights | initialize_kaiming(layer, shape, random, gain=FC_INIT_GAIN)
    content = safetensors.numpy.save(weights)
    if not output_path.exists() or output_path.read_bytes() != content:
        output_path.write_bytes(content)
    return missing_layers


def _select_samples(data: Path) -> list[Sample]:
    """Return the samples of `val` outside `minival`, round-robin by class, so that 20 cover all classes."""
    samples_by_class: dict[str, list[Sample]] = {}
    for sample in load_dataset(data).samples:
        if "val" in sample.splits and "minival" not in sample.splits:
            for label in {annotation.label for annotation in sample.objects if not annotation.difficult}:
                samples_by_class.setdefault(label, []).append(sample)
    samples_by_rank = {
        (rank, label): sample
        for label, samples in samples_by_class.items()
        for rank, sample in enumerate(samples)
    }
    return list(dict.fromkeys(samples_by_rank[key] for key in sorted(samples_by_rank)))
