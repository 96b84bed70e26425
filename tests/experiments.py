"""A small experiment on generated scenes, and helpers that run the command line on it."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from click.testing import CliRunner

from rcnn.cli.main import cli
from rcnn.datasets.synthetic import write_scenes

REPOSITORY = Path(__file__).resolve().parents[1]
IMAGE_COUNTS = {"train": 16, "val": 6}
# Crops of 99 pixels and few proposals keep a whole run to about a second.
CLASSIC_CONFIG = """
[data]
path = "data"
[proposals]
limit = 60
[warp]
size = 99
context = 7
[backbone]
weights = "random"
[finetune]
steps = 0
frozen = 5
positives = 4
background = 4
[svm]
layer = "pool5"
c = 0.01
"""
# Random convolutions are sufficient for plain shapes.
SHARED_CONFIG = """
preset = "shared"
[data]
path = "data"
[proposals]
limit = 100
[backbone]
name = "alexnet"
weights = "random"
[features]
size = 224
[pool]
channels = 24
"""
# So few proposals miss some objects, and each of the ten validation objects is worth about 0.1.
MIN_TRAINED_MAP = 0.8
FINETUNE_OPTIONS = ("--set", "finetune.steps=2", "svm.layer=fc7")
# Faster R-CNN with a trained backbone, for too few steps to learn anything.
FOUR_STEP_OPTIONS = (
    *("--preset", "faster", "--jobs", "1", "--set", "finetune.frozen=3", "features.size=128"),
    *("finetune.steps=3", "heads.width=64", "rpn.steps=3", "rpn.width=32", "rpn.training_limit=100"),
)
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def rcnn(*arguments, ok=True):
    """Run a command in this process, and assert that it succeeds if `ok`, or else fails with a message."""
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result


def parse_executed_steps(stderr):
    """Return the names of the steps that built artifacts, in order."""
    return re.findall(r"^([\w-]+): done in", stderr, re.MULTILINE)


@dataclass(frozen=True)
class Project:
    """A directory with a VOC dataset, a settings file, a cache and a model file."""

    directory: Path

    @classmethod
    def create(cls, directory, config, *, image_counts=IMAGE_COUNTS):
        project = cls(directory)
        write_scenes(project.data_directory, image_counts)
        project.config_path.write_text(config)
        return project

    @property
    def data_directory(self):
        return self.directory / "data"

    @property
    def cache_directory(self):
        return self.directory / "cache"

    @property
    def config_path(self):
        return self.directory / "experiment.toml"

    @property
    def model_path(self):
        return self.directory / "model.rcnn"

    def get_image_path(self, name):
        return self.data_directory / "JPEGImages" / f"{name}.jpg"

    def get_annotation_path(self, name):
        return self.data_directory / "Annotations" / f"{name}.xml"

    def list_annotation_paths(self, pattern="*"):
        return sorted((self.data_directory / "Annotations").glob(pattern))

    def read_ground_truth(self, name):
        """Return an image's `(n,)` labels and `(n, 4)` 0-based boxes, without rcnn's dataset loader."""
        elements = ElementTree.parse(self.get_annotation_path(name)).findall("object")
        labels = [element.findtext("name") for element in elements]
        boxes = [[float(element.findtext(f"bndbox/{tag}")) for tag in _CORNER_TAGS] for element in elements]
        return np.array(labels), np.array(boxes) - [1, 1, 0, 0]

    def add_object(self, name, label, box):
        """Append an object with a 1-based VOC `box` to an image's annotation."""
        corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(_CORNER_TAGS, box, strict=True))
        element = f"<object><name>{label}</name><bndbox>{corners}</bndbox></object>"
        path = self.get_annotation_path(name)
        path.write_text(path.read_text().replace("</annotation>", f"{element}</annotation>"))

    def run(self, command, *options, ok=True):
        return rcnn(*self._build_arguments(command, options), ok=ok)

    def run_json(self, command, *options):
        return json.loads(self.run(command, "--json", *options).stdout)

    def run_and_list_steps(self, command, *options):
        return parse_executed_steps(self.run(command, *options).stderr)

    def train(self, *options):
        """Write `model_path`, and return the metrics."""
        return self.run_json("train", "-o", self.model_path, *options)

    def get_status(self, *options):
        """Return each stage's state and reason."""
        stages = self.run_json("status", *options)["stages"]
        return {stage["name"]: (stage["state"], stage["reason"]) for stage in stages}

    def list_outdated_stages(self, *options):
        return [name for name, (state, _) in self.get_status(*options).items() if state != "fresh"]

    def start_process(self, command, *options, setup_code="", environment=None):
        """Run a command in a subprocess, after the Python statements `setup_code`."""
        script = f"{setup_code}\nfrom rcnn.cli.main import main\nmain()"
        return subprocess.Popen(
            [sys.executable, "-c", script, *map(str, self._build_arguments(command, options))],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=self.directory,
            env={**os.environ, **(environment or {})},
        )

    def list_artifacts(self, kind="*"):
        """Return paths relative to the cache. They include content digests: equal sets mean equal bytes."""
        paths = self.cache_directory.glob(f"{kind}/??/*.h5")
        return {str(path.relative_to(self.cache_directory)) for path in paths}

    def copy(self, directory, *, with_results=True):
        """Copy the project, with or without its cache and model files."""
        ignored_patterns = [] if with_results else ["cache", "*.rcnn"]
        shutil.copytree(self.directory, directory, ignore=shutil.ignore_patterns(*ignored_patterns))
        return Project(directory)

    def _build_arguments(self, command, options):
        return [
            command,
            "--config",
            self.config_path,
            "--cache",
            self.cache_directory,
            "--device",
            "cpu",
            *options,
        ]


def create_trained_project(directory, config):
    project = Project.create(directory, config)
    with chdir(directory):
        project.train()
    return project


def train_and_evaluate_model(project, *options):
    """Train, assert that the model file alone reproduces the cached run's metrics, and return the mAP."""
    expected = project.train(*options)
    arguments = "--model", project.model_path, "--data", project.data_directory, "--device", "cpu"
    actual = json.loads(rcnn("evaluate", "--json", *arguments).stdout)
    for metric in ("map_voc07", "map_coco"):
        assert abs(actual[metric] - expected[metric]) < 1e-3
    return expected["map_voc07"]


def compute_iou(first_boxes, second_boxes):
    """Return torchvision's `(n, m)` IoU matrix, which is independent of rcnn's."""
    import torch
    from torchvision.ops import box_iou

    return box_iou(torch.tensor(first_boxes).double(), torch.tensor(second_boxes).double()).numpy()
