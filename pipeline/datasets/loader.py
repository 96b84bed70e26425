"""Loading of a dataset in any supported format. The package docstring lists the phases."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from rcnn.config.schema import parse_value
from rcnn.datasets.assembly import UNLABELED_IMAGE, DatasetAssembler, HeaderReader
from rcnn.datasets.discovery import (
    discover_files,
    discover_plugin_files,
    get_dataset_directory,
    list_neighbor_images,
    match_neighbor_images,
)
from rcnn.datasets.files import EXPORT_MANIFEST, UNSUPPORTED_IMAGE, Listing, is_file, is_unsupported_image
from rcnn.datasets.formats import FORMATS
from rcnn.datasets.formats.base import UNREAD_FILE, LabelSource, ParsedLabels
from rcnn.datasets.formats.plugin import format_plugin_hint, read_plugin_labels
from rcnn.datasets.formats.split_lists import apply_split_lists
from rcnn.datasets.formats.yolo import drop_misplaced_records, get_label_paths
from rcnn.datasets.images import header
from rcnn.datasets.matching import is_input_image, match_images
from rcnn.datasets.merging import Candidate, merge_candidates
from rcnn.datasets.paths import fold_case, get_name, get_parent, make_absolute, strip_image_suffix
from rcnn.datasets.predictions import PredictionFilter
from rcnn.datasets.summary import format_problems
from rcnn.datasets.types import Dataset, Problem
from rcnn.stages.common.component import Component
from rcnn.stages.common.components import DATASET_FORMATS
from rcnn.stages.common.errors import RcnnError

_FORMAT_HINT = (
    "rcnn reads PASCAL VOC XML, COCO JSON, YOLO text with data.yaml or classes.txt, and CSV. "
    "Pass the directory that contains both the labels and the images."
)


def load_dataset(
    path: str | Path,
    *,
    format: str = "auto",
    require_images: bool = True,
    read_header: HeaderReader = header.read_header,
) -> Dataset:
    """Read the dataset at `path`, a directory or a label file.

    `format` is the value of `data.format`: `auto` tries the plugins, and then the built-in formats.
    Without `require_images`, labels whose image is missing are kept, with the size that they record.
    `read_header` replaces `images.header.read_header`, for example by a cached version.
    Skipped and repaired inputs are in `Dataset.problems`; ambiguous or missing labels raise `RcnnError`.
    """
    dataset = load_plugin_dataset(path, format, require_images=require_images, read_header=read_header)
    return dataset or load_builtin_dataset(
        path, format, require_images=require_images, read_header=read_header
    )


def load_plugin_dataset(
    path: str | Path, format: str, *, require_images: bool = True, read_header: HeaderReader
) -> Dataset | None:
    """Return the result of `load_dataset` if a plugin reads `path`, or else None."""
    target = make_absolute(path)
    directory = get_dataset_directory(target)
    match = read_plugin_labels(_parse_format(format), target, directory)
    if not match:
        return None
    name, labels = match
    assembler = DatasetAssembler(directory, require_images, read_header)
    loader = _DatasetLoader(
        target, discover_plugin_files(target, directory), {name: lambda _: labels}, assembler
    )
    for record in labels.records:
        image = make_absolute(os.path.join(directory, record.image_names[0]))
        if is_file(image) and loader.is_input(image):
            record.exact_image = image
    return loader.load(hint="`image` must be absolute, or relative to the dataset's directory.")


def load_builtin_dataset(
    path: str | Path, format: str, *, require_images: bool = True, read_header: HeaderReader
) -> Dataset:
    """Return the result of `load_dataset` without plugins. Every file access is logged."""
    target = make_absolute(path)
    directory = get_dataset_directory(target)
    format = _parse_format(format)
    readers = {name: label_format.read for name, label_format in FORMATS.items() if format in ("auto", name)}
    assembler = DatasetAssembler(directory, require_images, read_header)
    hint = f"{_FORMAT_HINT} {format_plugin_hint()}" if format == "auto" else f"data.format is {format}."
    return _DatasetLoader(target, discover_files(target, directory), readers, assembler).load(hint=hint)


def _parse_format(format: str) -> Component:
    return (
        format if isinstance(format, Component) else DATASET_FORMATS.get(parse_value("data.format", format))
    )


class _DatasetLoader:
    """The state of one `load_dataset` call."""

    def __init__(
        self,
        target: str,
        listing: Listing,
        readers: Mapping[str, Callable[[LabelSource], ParsedLabels]],
        assembler: DatasetAssembler,
    ) -> None:
        self.target = target
        self.directory = assembler.directory
        self.listing = listing
        self.readers = readers
        self.assembler = assembler
        self.is_input = cache(is_input_image)

    @cached_property
    def neighbor_images(self) -> list[str]:
        return list_neighbor_images(self.directory)

    def load(self, *, hint: str) -> Dataset:
        """Return the dataset. `hint` ends the error message if there is no labeled image."""
        listing = self.listing
        drawn = [image for image in listing.images if not self.is_input(image)]
        listing.problems += [Problem("Image with detections that rcnn drew, skipped", path) for path in drawn]
        listing.images = list(filter(self.is_input, listing.images))
        candidates, predictions = self._read_candidates()

        usable = [item for item in candidates if any(sample.objects for sample in item.dataset.samples)]
        usable = usable or [item for item in candidates if item.dataset.samples][:1]
        if not usable:
            causes = [problem for item in candidates for problem in item.dataset.problems]
            causes = [problem for problem in causes + listing.problems if problem.kind != UNLABELED_IMAGE]
            lines = format_problems(_make_relative(causes, self.directory))
            raise RcnnError("\n".join([f"No labeled images in {self.target}.", *lines, hint]))

        dataset = merge_candidates(usable, self.assembler, target=self.target)
        problems = [*listing.problems, *predictions, *dataset.problems, *_list_unread_files(candidates)]
        unassigned = [sample.name for sample in dataset.samples if not sample.splits]
        if len(unassigned) < len(dataset.samples):
            problems += [Problem("Labeled image in no split", name) for name in unassigned]
        return replace(dataset, problems=_make_relative(problems, dataset.root.as_posix()))

    def _read_candidates(self) -> tuple[list[Candidate], list[Problem]]:
        """Read every format, and report exported predictions. They are labels only if no others exist."""
        predictions = PredictionFilter(self.listing.manifests)
        candidates = self._read_formats(predictions.filter_files(self.listing.files), predictions)
        kind = "Detections that rcnn exported, not read as labels"
        if predictions.excluded and not any(candidate.dataset.samples for candidate in candidates):
            images = {image for images in predictions.excluded.values() for image in images if is_file(image)}
            self.listing.images = sorted({*filter(self.is_input, images), *self.listing.images})
            candidates = self._read_formats(self.listing.files, None)
            kind = "These labels are detections that rcnn exported"
        kind += f" (once they are corrected, delete {EXPORT_MANIFEST})"
        return candidates, [Problem(kind, file) for file in predictions.excluded]

    def _read_formats(self, files: list[str], predictions: PredictionFilter | None) -> list[Candidate]:
        """Return a candidate, possibly without samples, per format that occurs in `files`."""
        filter_files = predictions.filter_files if predictions else list
        source = LabelSource(self.target, self.directory, files, self.listing.images, filter_files)
        parsed = {name: read(source) for name, read in self.readers.items()}
        candidates = []
        for name, labels in parsed.items():
            if not labels.records and not labels.problems:
                continue
            images = self._match_images(labels)
            if labels.listed_images:
                drop_misplaced_records(labels)
                _filter_backgrounds(labels, set(files), predictions)
            has_splits = any(record.splits for record in labels.records)
            if labels.records and not labels.has_file_per_image and not has_splits:
                apply_split_lists(labels, files)
            # Outside the target, only the directories that contain labeled images belong to the dataset.
            directories = set(map(get_parent, labels.get_matched_images()))
            prefix = self.target + "/"
            images = [path for path in images if path.startswith(prefix) or get_parent(path) in directories]
            candidates.append(Candidate(self.assembler.assemble(name, labels, images), labels, images))
        return candidates

    def _match_images(self, labels: ParsedLabels) -> list[str]:
        """Assign images to the records of `labels`, and return all supported images that were considered."""
        listed = labels.listed_images
        labels.listed_images = {path: listed[path] for path in filter(self.is_input, listed)}
        images = list(dict.fromkeys([*self.listing.images, *labels.listed_images]))
        # Unsupported images take part, so that their labels do not match another image with the same stem.
        match_images(labels, [*images, *self.listing.unsupported_images])
        if self._needs_neighbor_images(labels):
            neighbors = self.neighbor_images
            match_neighbor_images(labels, images, neighbors, directory=self.directory, is_input=self.is_input)
            directories = set(map(get_parent, labels.get_matched_images()))
            siblings = [path for path in neighbors if get_parent(path) in directories]
            siblings = [path for path in siblings if not is_unsupported_image(path) and self.is_input(path)]
            images = list(dict.fromkeys(images + siblings))
        for record in labels.records:
            if record.image and is_unsupported_image(record.image):
                if not record.image.startswith(self.directory + "/"):  # The listing reports the others.
                    labels.problems.append(Problem(UNSUPPORTED_IMAGE, record.image))
                record.image = None
        return images

    def _needs_neighbor_images(self, labels: ParsedLabels) -> bool:
        """Return whether images are missing, and none is in the directory or in a split of data.yaml."""
        records = [record for record in labels.records if not record.error]
        if not self.assembler.require_images:
            records = [record for record in records if not record.recorded_size]
        images = [record.image for record in records if record.image]
        if any(image.startswith(self.directory + "/") or image in labels.listed_images for image in images):
            return False
        return len(images) < len(records) and any(record.objects for record in records)


def _filter_backgrounds(labels: ParsedLabels, files: set[str], predictions: PredictionFilter | None) -> None:
    """Unlist the images without a record that have predictions, or an XML file that is not among `files`."""
    backgrounds = sorted(labels.listed_images.keys() - labels.get_matched_images())
    directories = {get_parent(path) for image in backgrounds for path in get_label_paths(image)}
    predicted_names = predictions.find_image_names(directories) if predictions and backgrounds else set()
    for image in backgrounds:
        xml_file = strip_image_suffix(image) + ".xml"
        if fold_case(get_name(image)) in predicted_names:
            del labels.listed_images[image]
        elif xml_file not in files and is_file(xml_file):
            del labels.listed_images[image]
            labels.problems.append(Problem(UNREAD_FILE, xml_file, "pass the dataset's directory as --data"))


def _list_unread_files(candidates: list[Candidate]) -> list[Problem]:
    """Report the label files of the formats that gave no samples."""
    unused = [item for item in candidates if not item.dataset.samples]
    problems = [problem for item in unused for problem in item.labels.problems if problem.kind == UNREAD_FILE]
    detail = "all of its images are missing"
    return problems + [Problem(UNREAD_FILE, item.selector, detail) for item in unused if item.selector]


def _make_relative(problems: Iterable[Problem], root: str) -> tuple[Problem, ...]:
    return tuple(problem._replace(file=problem.file.removeprefix(root + "/")) for problem in problems)
