"""Assembly of a `Dataset` from label records that are matched to their images."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

from rcnn.datasets import repair
from rcnn.datasets.files import LabelError, log_file_read
from rcnn.datasets.formats.base import ImageRecord, ParsedLabels
from rcnn.datasets.images.header import get_error_reason, get_upright_size
from rcnn.datasets.paths import find_common_directory, get_name, get_parent, strip_image_suffix, strip_root
from rcnn.datasets.split_names import find_split_name
from rcnn.datasets.types import Dataset, LabeledObject, Problem, Sample
from rcnn.stages.common.errors import RcnnError

# Returns `(stored width, stored height, EXIF orientation)`, as `images.header.read_header` does.
HeaderReader = Callable[[Path], Sequence[int]]

# A record, and the path and header of its image.
_OpenedRecord = tuple[ImageRecord, Path, Sequence[int]]

UNLABELED_IMAGE = "Image without labels, skipped"
_BACKGROUND_IMAGE = "Image without a label file in a split of data.yaml, used as background"


@dataclass(frozen=True)
class DatasetAssembler:
    """Builds the datasets of one `directory`. The other fields are the options of `load_dataset`."""

    directory: str
    require_images: bool
    read_header: HeaderReader

    def assemble(self, format: str, labels: ParsedLabels, images: list[str]) -> Dataset:
        """Return the dataset of `labels`, with absolute paths in its problems.

        Those of `images` that have no record are reported as unlabeled.
        """
        problems = list(labels.problems)
        records = self._select_records(labels, images, problems)
        root = find_common_directory(self.directory, set(map(get_parent, map(_get_image_path, records))))
        _assign_splits(records, labels.listed_images, root)
        if labels.classes is None:
            repair.merge_class_spellings(records, problems)
        headers = list(self._read_headers(records, problems))
        samples = _make_ids_unique(_build_samples(headers, root, problems))

        classes = labels.classes or sorted({item.label for sample in samples for item in sample.objects})
        declared_ids = labels.category_ids
        unused_ids = count(max(declared_ids.values(), default=0) + 1)
        ids = {name: declared_ids[name] if name in declared_ids else next(unused_ids) for name in classes}
        return Dataset(Path(root), format, tuple(classes), samples, tuple(problems), ids)

    def _select_records(
        self, labels: ParsedLabels, images: list[str], problems: list[Problem]
    ) -> list[ImageRecord]:
        """Return the usable records, and an empty record per background image."""
        label_directories = {get_parent(record.label_file) for record in labels.records if not record.error}
        records = []
        for record in labels.records:
            file = record.label_file
            has_size = record.recorded_size or not record.is_normalized
            if record.error:
                # An unreadable file with no image, outside the label directories, belongs to another program.
                if record.image or not label_directories or get_parent(file) in label_directories:
                    problems.append(Problem("Unreadable label file, image skipped", file, record.error))
            elif record.image or has_size and not self.require_images:
                records.append(record)
            else:
                detail = "" if labels.has_file_per_image else record.image_names[0]
                problems.append(Problem("Labels whose image is missing, skipped", file, detail))
        labeled_images = labels.get_matched_images()
        for image in sorted(labels.listed_images.keys() - labeled_images):
            records.append(ImageRecord(image, (get_name(image),), image=image))
            problems.append(Problem(_BACKGROUND_IMAGE, image))
        if self.require_images:
            labeled_images.update(labels.listed_images)
            problems += [Problem(UNLABELED_IMAGE, image) for image in images if image not in labeled_images]
        return records

    def _read_headers(self, records: list[ImageRecord], problems: list[Problem]) -> Iterator[_OpenedRecord]:
        """Yield `(record, image path, header)`, except for unreadable images that are required."""
        for record in records:
            image = _get_image_path(record)
            log_file_read(image)
            path = Path(image)
            try:
                yield record, path, self.read_header(path) if record.image else repair.infer_header(record)
            except RcnnError as error:
                if record.recorded_size and not self.require_images:
                    yield record, path, repair.infer_header(record)
                else:
                    reason = get_error_reason(error, path)
                    problems.append(Problem("Unreadable image, skipped", image, reason))


def are_same_objects(first: Sequence[LabeledObject], second: Sequence[LabeledObject]) -> bool:
    """Return whether labels and boxes are equal in any order, to within `COORDINATE_TOLERANCE` pixels."""
    unmatched = list(second)
    for item in first:
        for other in unmatched:
            differences = (abs(a - b) for a, b in zip(item.box, other.box, strict=True))
            if other.label == item.label and max(differences) <= repair.COORDINATE_TOLERANCE:
                unmatched.remove(other)
                break
        else:
            return False
    return not unmatched


def _get_image_path(record: ImageRecord) -> str:
    """Return the path of the matched image, or else the recorded name below the label file's directory."""
    return record.image or f"{get_parent(record.label_file)}/{record.image_names[0].lstrip('/')}"


def _assign_splits(records: list[ImageRecord], listed_images: dict[str, tuple[str, ...]], root: str) -> None:
    """Set the splits from `listed_images`, or else, if no record has a split, from the directory names."""
    if listed_images:
        for record in records:
            record.splits = listed_images.get(record.image or "", ())
    elif not any(record.splits for record in records):

        @cache
        def find_split(directory: str) -> str | None:
            return find_split_name(reversed(strip_root(directory, root).split("/")))

        splits = [
            find_split(get_parent(record.label_file)) or find_split(get_parent(record.image or ""))
            for record in records
        ]
        # A `train` directory beside only non-split directories, such as `cat` and `dog`, is a class.
        if set(splits) != {"train", None}:
            for record, split in zip(records, splits, strict=True):
                record.splits = (split,) if split else ()


def _build_samples(headers: list[_OpenedRecord], root: str, problems: list[Problem]) -> list[Sample]:
    """Return one sample per image, sorted by name."""
    downscaled = any(repair.was_downscaled(record, header) for record, _, header in headers)
    samples: dict[object, tuple[Sample, ImageRecord]] = {}
    for record, path, header in headers:
        image = _get_image_path(record)
        objects = repair.repair_objects(record, header, problems, images_were_downscaled=downscaled)
        image_id = strip_image_suffix(get_name(image)) if record.image_id is None else record.image_id
        splits = tuple(sorted(record.splits))
        sample = Sample(strip_root(image, root), path, *get_upright_size(*header), splits, objects, image_id)
        # Without an image file, equal names in two splits may refer to different images.
        key = record.image or (image, record.splits, record.image_id)
        if key in samples:
            sample = _merge_samples(*samples[key], sample, record, problems)
        samples[key] = sample, record
    return sorted((sample for sample, _ in samples.values()), key=lambda sample: (sample.name, sample.splits))


def _merge_samples(
    first: Sample, first_record: ImageRecord, second: Sample, record: ImageRecord, problems: list[Problem]
) -> Sample:
    """Merge two samples of one image, as from all.csv and train.csv. Different files must agree."""
    objects = first.objects
    if first_record.label_file == record.label_file and first_record.splits == record.splits:
        problems.append(Problem("Image listed twice, merged", first_record.label_file, first.name))
        objects = tuple(dict.fromkeys((*objects, *second.objects)))
    elif not are_same_objects(objects, second.objects):
        raise LabelError(
            record.label_file,
            f"it gives {first.name} other boxes than {first_record.label_file} does. All boxes of an image "
            "must be in one file and split. Choose one with --data, or move the other out of the dataset",
        )
    # COCO results refer to the image ids in the split's file.
    primary = second if second.splits and not first.splits else first
    return primary._replace(objects=objects, splits=tuple(sorted({*first.splits, *second.splits})))


def _make_ids_unique(samples: list[Sample]) -> tuple[Sample, ...]:
    """Replace an `image_id` that occurs twice in one split by the sample's name."""
    counts = Counter((sample.image_id, split) for sample in samples for split in sample.splits or ("",))
    ids = {image_id for (image_id, _), id_count in counts.items() if id_count > 1}
    return tuple(item._replace(image_id=item.name) if item.image_id in ids else item for item in samples)
