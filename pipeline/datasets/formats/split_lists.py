"""Text files that list the images of a split: VOC's `ImageSets`, and `train.txt` of Darknet and CVAT."""

import re
from collections.abc import Iterable

from rcnn.datasets.files import read_lines
from rcnn.datasets.formats.base import ImageRecord, ParsedLabels
from rcnn.datasets.paths import (
    decode_file_name,
    fold_case,
    get_name,
    get_parent,
    get_stem,
    get_suffix,
    strip_image_suffix,
)
from rcnn.datasets.split_names import mask_split_name, parse_split_name
from rcnn.datasets.types import Problem

LISTED_WITHOUT_LABELS = "Listed in a split but has no label file"
# A row of a per-class list of the VOC devkit, such as cat_train.txt.
_PER_CLASS_ROW = re.compile(r"\S\s+(-1|0|1)$")

_RecordIndex = dict[str, list[ImageRecord]]


def is_in_image_sets(file: str) -> bool:
    """Return whether `file` is below an `ImageSets` directory."""
    return "/imagesets/" in file.lower()


def is_named_after_split(file: str) -> bool:
    """Return whether the whole stem of `file` is a split name, as in `train.txt`."""
    return mask_split_name(get_stem(file)) == "*"


def is_split_list(file: str) -> bool:
    """Return whether the path `file` may be a split list."""
    return get_suffix(file) == ".txt" and (is_in_image_sets(file) or is_named_after_split(file))


def apply_split_lists(labels: ParsedLabels, files: Iterable[str]) -> None:
    """Add to the records of `labels` the splits that the split lists among `files` assign.

    `X/ImageSets/Main/train.txt` and `X/train.txt` apply to the label files below `X`, or else its parent.
    """
    label_files = {record.label_file for record in labels.records}
    indexes: dict[str, _RecordIndex] = {}
    for file in filter(is_split_list, files):
        devkit = re.fullmatch(r"(.*)/imagesets(?:/main)?", get_parent(file), re.IGNORECASE)
        if file in label_files or is_in_image_sets(file) and not devkit:
            continue
        root = devkit[1] if devkit else get_parent(file)
        stem = get_stem(file)
        split = str(parse_split_name(stem)) if is_named_after_split(file) else stem.lower()
        rows = [row.strip('"') for row in read_lines(file) if row and row[0] != "#"]
        if "_" in split and all(map(_PER_CLASS_ROW.search, rows[:100])):
            continue
        if root not in indexes:
            indexes[root] = _index_records(labels, root) or _index_records(labels, get_parent(root))
        for row in rows:
            records = _find_records(row, indexes[root]) or _find_records(decode_file_name(row), indexes[root])
            if not records:
                labels.problems.append(Problem(LISTED_WITHOUT_LABELS, file, row))
            for record in records:
                if split not in record.splits:
                    record.splits += (split,)


def _index_records(labels: ParsedLabels, root: str) -> _RecordIndex:
    """Index the records whose label file is below `root` by case-folded stem."""
    index: _RecordIndex = {}
    for record in labels.records:
        if record.label_file.startswith(root + "/"):
            name = get_name(_get_lookup_path(record))
            for variant in dict.fromkeys((name, fold_case(decode_file_name(name)))):
                index.setdefault(strip_image_suffix(variant), []).append(record)
    return index


def _get_lookup_path(record: ImageRecord) -> str:
    """Return the path of the label file without its suffix, or of the image if records share that file."""
    if get_suffix(record.label_file) in (".xml", ".txt"):
        return fold_case(record.label_file.rpartition(".")[0])
    return fold_case(record.image or record.image_names[0])


def _find_records(row: str, index: _RecordIndex) -> list[ImageRecord]:
    """Look up a `row`: an image's stem, name or path. PaddleDetection's rows end in the XML file's path."""
    path = strip_image_suffix(fold_case(row).replace("\\", "/")).removesuffix(".xml")
    records = index.get(get_name(path), [])
    if len(records) < 2:
        return records
    directories = set(get_parent(path).split("/")) - {"", "images"}
    counts = [len(directories & set(_get_lookup_path(record).split("/")[-3:-1])) for record in records]
    max_count = max(counts)
    return [record for record, count in zip(records, counts, strict=True) if count == max_count]
