"""Discovery of a dataset's files: those that a `--data` path selects, and neighboring images."""

import os
from collections.abc import Callable
from itertools import filterfalse
from typing import Literal

from rcnn.datasets.files import Listing, is_directory, is_file, list_directory, list_subdirectories
from rcnn.datasets.formats import FORMATS
from rcnn.datasets.formats.base import ParsedLabels
from rcnn.datasets.formats.plugin import format_plugin_hint
from rcnn.datasets.formats.split_lists import is_split_list
from rcnn.datasets.formats.yolo_config import declares_classes
from rcnn.datasets.matching import (
    IMAGE_DIRECTORY_PATTERN,
    get_specific_words,
    match_images,
    select_same_named_images,
)
from rcnn.datasets.paths import (
    count_common_parts,
    decode_file_name,
    fold_case,
    get_name,
    get_parent,
    get_stem,
    get_suffix,
)
from rcnn.datasets.split_names import TRAINING_SPLITS, mask_split_name, parse_split_name
from rcnn.datasets.types import Problem
from rcnn.stages.common.errors import RcnnError

_UNRELATED = "Same-named images in an unrelated directory, not used (move them beside the labels to use them)"

_Relation = Literal["related", "possible", "unrelated"]


def get_dataset_directory(target: str) -> str:
    """Return the absolute path `target` if it is a directory, or the directory of the file `target`."""
    if is_directory(target):
        return target
    if not is_file(target):
        raise RcnnError(f"There is no dataset at {target}. Pass a directory or a label file.")
    return get_parent(target) or "/"


def discover_files(target: str, directory: str) -> Listing:
    """Return the files that the absolute path `target` in `directory` selects for the built-in formats.

    A directory selects the label files of all formats below it, and a label file only those of its format.
    """
    label_suffixes = {suffix for label_format in FORMATS.values() for suffix in label_format.suffixes}
    suffix = get_suffix(target)
    if directory != target and suffix not in label_suffixes - {".txt"} and not declares_classes(target):
        raise RcnnError(
            f"{target} is not a dataset. Pass a directory or an .xml, .json, .yaml or .csv file. "
            + format_plugin_hint()
        )
    listing = list_directory(directory)
    if directory == target:
        listing.files += _list_image_sets(directory)
    elif suffix == ".xml":
        for sibling in map(list_directory, _find_other_split_directories(directory)):
            listing.files += sibling.files
            listing.images += sibling.images
            listing.manifests += sibling.manifests
        listing.files = [file for file in listing.files if get_suffix(file) == ".xml" or is_split_list(file)]
        listing.files += _list_image_sets(directory)
    elif declares_classes(target):
        text_files = [file for file in listing.files if get_suffix(file) == ".txt"]
        listing.files = [target, *filterfalse(declares_classes, text_files)]
    else:
        listing.files = sorted({target, *_find_other_split_files(target)})
        for other_directory in sorted(set(map(get_parent, listing.files)) - {get_parent(target)}):
            listing.images += list_directory(other_directory).images
    listing.files = [file for file in listing.files if get_suffix(file) in label_suffixes]
    return listing


def discover_plugin_files(target: str, directory: str) -> Listing:
    """Return the images and split lists in `directory`. A plugin finds its own label files."""
    listing = list_directory(directory)
    files = listing.files + _list_image_sets(directory) if directory == target else []
    listing.files = list(filter(is_split_list, files))
    return listing


def _list_image_sets(directory: str) -> list[str]:
    """Return the files in the `ImageSets` directory beside a VOC `Annotations` directory."""
    if get_name(directory).lower() != "annotations":
        return []
    siblings = list_subdirectories(get_parent(directory))
    paths = [path for path in siblings if get_name(path).lower() == "imagesets"]
    return [file for path in paths for file in list_directory(path).files]


def _find_other_split_files(file: str) -> list[str]:
    """Return the other splits' files if the name or directory of `file` denotes a training split."""
    directory = get_parent(file)
    split = parse_split_name(get_stem(file))
    if split in TRAINING_SPLITS:
        return _select_split_variants(file, list_directory(directory, recursive=False).files)
    siblings = [] if split else _find_other_split_directories(directory)
    return list(filter(is_file, (f"{sibling}/{get_name(file)}" for sibling in siblings)))


def _find_other_split_directories(directory: str) -> list[str]:
    """Return siblings such as `valid` and `test` if `directory` is named after a training split."""
    if parse_split_name(get_name(directory)) not in TRAINING_SPLITS:
        return []
    return _select_split_variants(directory, list_subdirectories(get_parent(directory)))


def _select_split_variants(path: str, candidates: list[str]) -> list[str]:
    """Return the other `candidates` whose name differs from that of `path` only in the split."""
    pattern = mask_split_name(get_name(path))
    return [other for other in candidates if other != path and mask_split_name(get_name(other)) == pattern]


def list_neighbor_images(directory: str) -> list[str]:
    """Return the images, also unsupported ones, in the surroundings of a label `directory`.

    These are its parent, its siblings, and the siblings of its parent that are named like `images`.
    """
    parent = os.path.dirname(directory)
    listings = [list_directory(parent, recursive=False)]
    for sibling in list_subdirectories(parent):
        if sibling != directory:
            name = get_name(sibling)
            recursive = bool(IMAGE_DIRECTORY_PATTERN.search(name) or parse_split_name(name))
            listings.append(list_directory(sibling, recursive=recursive))
    for path in list_subdirectories(os.path.dirname(parent)):
        if path != parent and IMAGE_DIRECTORY_PATTERN.search(get_name(path)):
            listings.append(list_directory(path))
    return [image for listing in listings for image in (*listing.images, *listing.unsupported_images)]


def match_neighbor_images(
    labels: ParsedLabels,
    images: list[str],
    neighbors: list[str],
    *,
    directory: str,
    is_input: Callable[[str], bool],
) -> None:
    """Match `labels` against `images` and those `neighbors` that are related to the label `directory`.

    Names such as `IMG_0001.jpg` are common, so an equal file name alone does not relate two directories.
    `is_input` filters the neighbors; it is called only for those whose name occurs in the labels.
    """
    candidates = list(filter(is_input, select_same_named_images(labels, neighbors)))
    recorded_names = {
        fold_case(get_name(get_parent(decode_file_name(name))))
        for record in labels.records
        for name in record.image_names
    }
    relations = {
        image_directory: _classify_directory(image_directory, directory, recorded_names)
        for image_directory in sorted(set(map(get_parent, candidates)))
    }
    has_images = "related" in relations.values() or labels.get_matched_images()
    required_relation = "related" if has_images else "possible"
    selected = [image for image in candidates if relations[get_parent(image)] == required_relation]
    match_images(labels, dict.fromkeys([*images, *selected]))
    if has_images:
        return
    if selected:
        used = relations.keys() & map(get_parent, labels.get_matched_images())
        labels.problems += [Problem("Images from a neighboring directory", path) for path in sorted(used)]
    else:
        labels.problems += [Problem(_UNRELATED, path) for path in relations]


def _classify_directory(image_directory: str, label_directory: str, recorded_names: set[str]) -> _Relation:
    """Relate two directories. `recorded_names` are the case-folded directory names in the labels' paths."""
    image_parts = image_directory.split("/")
    label_parts = label_directory.split("/")
    depth = count_common_parts(image_parts, label_parts)
    image_branch = image_parts[depth:] or image_parts[-1:]
    label_branch = label_parts[depth:]
    if not label_branch:
        return "related"
    is_recorded = fold_case(image_parts[-1]) in recorded_names and not _is_generic_name(image_parts[-1])
    if is_recorded or get_specific_words(image_branch[0]) == get_specific_words(label_branch[0]) != []:
        return "related"
    is_sibling = len(label_branch) == 1
    # A name such as `labels` or `xml` marks one part of a dataset whose root is the parent directory.
    is_dataset_part = _is_generic_name(label_branch[0])
    if _is_generic_name(image_branch[0]) and (is_sibling or is_dataset_part):
        return "related"
    if is_sibling and is_dataset_part:
        return "related" if depth == len(image_parts) else "possible"
    return "unrelated"


def _is_generic_name(name: str) -> bool:
    """Return True for `JPEGImages`, `val2017` or `labels_xml`, and False for `holiday-images` or `2024`."""
    return any(map(str.isalpha, name)) and not get_specific_words(name)
