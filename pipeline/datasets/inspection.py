"""Inspection of a dataset for `rcnn data`: all checks, and their result as JSON or text."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rcnn.config.schema import Settings
from rcnn.datasets.loader import load_dataset
from rcnn.datasets.splits import Splits, group_by_split, resolve_splits
from rcnn.datasets.summary import escape_unprintable, format_problem, group_problems
from rcnn.datasets.types import Dataset, Problem, Sample
from rcnn.datasets.validation import find_small_objects, find_undecodable_images
from rcnn.stages.common.errors import RcnnError

# A larger dataset is decoded only on request. Training validates every image regardless.
MAX_DECODED_PIXELS = 3_000_000_000


@dataclass(frozen=True)
class DatasetReport:
    """A dataset whose `problems` include the results of all checks."""

    dataset: Dataset
    # The splits that the settings select, or None if the dataset cannot be trained on.
    splits: Splits | None
    # False if only the image headers were checked.
    images_decoded: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `rcnn data --json`. Boxes are `[x1, y1, x2, y2]`, rounded to 4 decimals."""
        dataset = self.dataset
        images = list(map(_serialize_sample, dataset.samples))
        problems = [problem._asdict() for problem in dataset.problems]
        return {"format": dataset.format, "classes": dataset.classes, "images": images, "problems": problems}

    def format_text(self) -> str:
        """Return the counts, the class table and every problem, with unprintable characters escaped."""
        lines = [*self._format_counts(), "", *self._format_class_table()]
        for kind, problems in group_problems(self.dataset.problems).items():
            lines += ["", f"{kind}: {len(problems):,}", *(f"  {format_problem(item)}" for item in problems)]
        return "\n".join(map(escape_unprintable, lines))

    def _format_counts(self) -> Iterator[str]:
        dataset = self.dataset
        objects = [item for sample in dataset.samples for item in sample.objects]
        background_count = sum(not sample.objects for sample in dataset.samples)
        difficult_count = sum(item.difficult for item in objects)
        crowd_count = sum(item.crowd for item in objects)
        split_sizes = [f"{name} {len(samples):,}" for name, samples in group_by_split(dataset).items()]
        yield f"Dataset  {dataset.root} ({dataset.format.upper()})"
        yield f"Images   {len(dataset.samples):,} ({background_count:,} with no objects)"
        yield f"Splits   {', '.join(split_sizes) or 'none'}"
        if splits := self.splits:
            note = splits.note or f"Uses {splits.train_name}, and is evaluated on {splits.test_name}."
            yield f"Training {note}"
        yield f"Objects  {len(objects):,} ({difficult_count:,} difficult, {crowd_count:,} crowds)"
        boxes = (item.box for item in objects)
        if sizes := sorted(math.sqrt((x2 - x1) * (y2 - y1)) for x1, y1, x2, y2 in boxes):
            median = sizes[len(sizes) // 2]
            yield f"Sizes    min {sizes[0]:.0f}, median {median:.0f}, max {sizes[-1]:.0f} px (sqrt of area)"

    def _format_class_table(self) -> Iterator[str]:
        """Yield the object counts per class and split. The name is last, so it cannot misalign them."""
        columns = {"all": self.dataset.samples} | group_by_split(self.dataset)
        counts = {name: _count_objects(samples) for name, samples in columns.items()}
        train_counts = _count_objects(self.splits.train) if self.splits else counts["all"]
        test_counts = _count_objects(self.splits.test) if self.splits else counts["all"]
        width = max(8, *map(len, columns)) + 1
        yield "".join(f"{name:>{width}}" for name in columns) + "  class"
        for label in self.dataset.classes:
            row = "".join(f"{column[label]:>{width},}" for column in counts.values()) + f"  {label}"
            if train_counts[label] < 2:
                row += "  (one training example)" if train_counts[label] else "  (no training example)"
            elif not test_counts[label]:
                row += "  (no evaluation example)"
            yield row


def inspect_dataset(path: Path, settings: Settings, *, check_all: bool = False) -> DatasetReport:
    """Load the dataset at `path`, and check it as training with `settings` would.

    The images are decoded if they have at most `MAX_DECODED_PIXELS` in total, or with `check_all`.
    """
    data = settings.data
    dataset = load_dataset(path, format=data.format)
    problems = list(dataset.problems)
    pixel_count = sum(sample.width * sample.height for sample in dataset.samples)
    decode = check_all or pixel_count <= MAX_DECODED_PIXELS
    if decode:
        problems += find_undecodable_images(dataset.samples)
    problems += find_small_objects(dataset.samples, settings.proposals)
    try:
        splits = resolve_splits(
            dataset, train=data.train, test=data.test, holdout=data.holdout, seed=data.seed, keep_copies=True
        )
        problems += splits.excluded
    except RcnnError as error:
        splits = None
        problems.append(Problem("Dataset cannot be trained on", str(path), str(error)))
    return DatasetReport(replace(dataset, problems=tuple(problems)), splits, images_decoded=decode)


def _serialize_sample(sample: Sample) -> dict[str, Any]:
    objects = [
        {"label": label, "box": [round(value, 4) for value in box], "difficult": difficult, "crowd": crowd}
        for label, box, difficult, crowd, _ in sample.objects
    ]
    size = {"width": sample.width, "height": sample.height}
    return {"file": sample.name, **size, "splits": sample.splits, "objects": objects}


def _count_objects(samples: Sequence[Sample]) -> Counter[str]:
    return Counter(item.label for sample in samples for item in sample.objects)
