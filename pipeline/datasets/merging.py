"""Reconciliation of several label formats in one directory."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rcnn.datasets.assembly import DatasetAssembler, are_same_objects
from rcnn.datasets.formats.base import ParsedLabels
from rcnn.datasets.formats.split_lists import LISTED_WITHOUT_LABELS
from rcnn.datasets.types import Dataset, Problem
from rcnn.stages.common.errors import RcnnError


class Candidate(NamedTuple):
    """The dataset according to one format, and the `labels` and `images` that it was assembled from."""

    dataset: Dataset
    labels: ParsedLabels
    images: list[str]

    @property
    def selector(self) -> str:
        """The file that selects this format when passed as `--data`, or "" if no file is readable."""
        if self.labels.selector is not None:
            return self.labels.selector
        readable = [record for record in self.labels.records if not record.error]
        return min(readable, key=lambda record: "train" not in record.splits).label_file if readable else ""


def merge_candidates(candidates: list[Candidate], assembler: DatasetAssembler, *, target: str) -> Dataset:
    """Return the one dataset that `candidates` describe. `target` is the `--data` path, for error messages.

    Formats that label disjoint images are united. Formats that label a common image must agree entirely,
    and the first is used; otherwise `RcnnError` lists the choices.
    """
    distinct: list[Candidate] = []
    for candidate in candidates:
        indices = [index for index, other in enumerate(distinct) if _share_images(other, candidate)]
        if not indices:
            distinct.append(candidate)
        for index in indices:
            if difference := _describe_difference(distinct[index].dataset, candidate.dataset):
                choices = [
                    f"  {item.dataset.format}: --data {shlex.quote(item.selector)}" for item in candidates
                ]
                raise RcnnError(
                    f"{target} has labels in formats that differ ({difference}). "
                    "Move one out of it, or choose one (an XML file selects its directory):\n"
                    + "\n".join(choices)
                )
            distinct[index] = _inherit_splits(distinct[index], candidate.dataset)
    return distinct[0].dataset if len(distinct) == 1 else _unite_candidates(distinct, assembler)


def _share_images(first: Candidate, second: Candidate) -> bool:
    """Return whether both label a common image. This is assumed if either has no image files."""
    first_images = first.labels.get_matched_images()
    second_images = second.labels.get_matched_images()
    return not first_images or not second_images or not first_images.isdisjoint(second_images)


def _describe_difference(first: Dataset, second: Dataset) -> str:
    """Describe the first difference, or return "". Background images are ignored: CSV may omit them."""
    first_samples = {sample.path: sample for sample in first.samples if sample.objects}
    second_samples = {sample.path: sample for sample in second.samples if sample.objects}
    have_splits = _has_splits(first) and _has_splits(second)
    for path in sorted(first_samples.keys() | second_samples.keys()):
        left = first_samples.get(path)
        right = second_samples.get(path)
        if not left or not right or not are_same_objects(left.objects, right.objects):
            return f"in the boxes of {path.name}"
        left_splits = {split.replace("valid", "val") for split in left.splits}
        right_splits = {split.replace("valid", "val") for split in right.splits}
        if have_splits and left_splits != right_splits and left_splits.isdisjoint(right_splits):
            return f"in the split of {path.name}"
    return ""


def _has_splits(dataset: Dataset) -> bool:
    return any(sample.splits for sample in dataset.samples)


def _inherit_splits(candidate: Candidate, equivalent: Dataset) -> Candidate:
    """Return `candidate` with the splits of the `equivalent` dataset, unless it has splits already."""
    if _has_splits(candidate.dataset):
        return candidate
    splits = {sample.path: sample.splits for sample in equivalent.samples}
    samples = tuple(item._replace(splits=splits.get(item.path, ())) for item in candidate.dataset.samples)
    for record in candidate.labels.records:
        record.splits = splits.get(Path(record.image or ""), ())
    return candidate._replace(dataset=replace(candidate.dataset, samples=samples))


def _unite_candidates(candidates: list[Candidate], assembler: DatasetAssembler) -> Dataset:
    """Return the union of disjoint candidates. The largest keeps its class order and category ids."""
    candidates = sorted(candidates, key=lambda candidate: -len(candidate.dataset.samples))
    union = ParsedLabels(
        classes=list(dict.fromkeys(name for candidate in candidates for name in candidate.dataset.classes)),
        category_ids=dict(candidates[0].dataset.category_ids),
    )
    for _, labels, _ in candidates:
        union.records += labels.records
        union.listed_images |= labels.listed_images
        union.problems += [problem for problem in labels.problems if problem.kind != LISTED_WITHOUT_LABELS]
    # A row of a split list lacks labels only if it does in every format.
    common_problems = set.intersection(*(set(candidate.labels.problems) for candidate in candidates))
    union.problems += sorted(problem for problem in common_problems if problem.kind == LISTED_WITHOUT_LABELS)
    kind = "Further images labeled in another format, included"
    union.problems += [Problem(kind, other.selector, other.dataset.format) for other in candidates[1:]]
    images = list(dict.fromkeys(image for candidate in candidates for image in candidate.images))
    return assembler.assemble("+".join(candidate.dataset.format for candidate in candidates), union, images)
