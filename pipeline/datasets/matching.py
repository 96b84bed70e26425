"""Assignment of image files to label records.

The paths in label files often come from another host, and one stem may occur in several directories. Images
are therefore looked up by stem, and ranked by how similar their directory is to that of the labels.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from rcnn.datasets.files import is_file, is_unsupported_image, log_file_read
from rcnn.datasets.formats.base import ImageRecord, ParsedLabels
from rcnn.datasets.images.header import IMAGE_SUFFIXES
from rcnn.datasets.images.signature import is_drawn_image
from rcnn.datasets.paths import (
    count_common_parts,
    decode_file_name,
    fold_case,
    get_name,
    get_parent,
    get_stem,
    get_suffix,
)
from rcnn.datasets.split_names import mask_split_name, parse_split_name
from rcnn.stages.common.errors import RcnnError

IMAGE_DIRECTORY_PATTERN = re.compile(r"image|img|jpe?g|photo|picture|frame", re.IGNORECASE)
_GENERIC_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|xmls?")
_GENERIC_WORD = re.compile(
    r"(?:(?:image|img|jpe?g|png|photo|picture|frame|file|set|label|annotation|annot|anno?|xml|txt|json|csv)s?"
    r"|b?box(?:es)?|gt|pascal|voc|yolo|coco)+"
)
# Ranking more same-named images, such as the frames of many videos, would take quadratic time.
_MAX_RANKED_CANDIDATES = 8

# The similarity of an image's directory to a record, compared lexicographically:
# 0. the trailing directories shared with the recorded image path, or -1 for a match by a fallback name;
# 1. the leading directories shared with the label location;
# 2. the words shared by the remaining directories.
# `score[1:]` thus measures only the proximity of the image to the label file.
_Score = tuple[int, int, int]
_EXACT_SCORE = (sys.maxsize, 0, 0)


class _Match(NamedTuple):
    record: ImageRecord
    image: str
    # The directory of a per-image label file, or the path without suffix of a multi-image one.
    location: str
    score: _Score


def match_images(labels: ParsedLabels, images: Iterable[str]) -> None:
    """Set `image` of every record to its best match among `images`, or to None. A tie raises `RcnnError`."""
    index = _ImageIndex(images)
    matches = []
    for record in labels.records:
        location = get_parent(record.label_file)
        if not labels.has_file_per_image:
            location += f"/{get_stem(record.label_file)}"
        record.image, score = index.find_image(record, location)
        if record.image:
            matches.append(_Match(record, record.image, location, score))
    _reject_outranked_matches(matches, has_file_per_image=labels.has_file_per_image)
    if not labels.has_file_per_image:
        _reject_substitute_matches(matches)


def select_same_named_images(labels: ParsedLabels, images: Iterable[str]) -> list[str]:
    """Return the `images` whose stem is that of an image name in `labels`."""
    keys = {key for record in labels.records for name in record.image_names for key in _get_lookup_keys(name)}
    return [image for image in images if not keys.isdisjoint(_get_index_keys(image))]


def is_input_image(path: str) -> bool:
    """Return False for an image that rcnn drew detections on, and log the access."""
    log_file_read(path)
    return not is_drawn_image(path)


def get_specific_words(name: str) -> list[str]:
    """Return the words of a directory `name` that denote neither a split nor a file type."""
    words = re.findall(r"[^\W\d_]+", mask_split_name(fold_case(name)))
    return [word for word in words if not _GENERIC_WORD.fullmatch(word)]


def _reject_outranked_matches(matches: list[_Match], *, has_file_per_image: bool) -> None:
    """Keep a record whose image was deleted from matching a same-named image that belongs to other labels."""
    best_by_location: dict[str, _Score] = {}
    # The keys are images and image directories.
    best_by_path: dict[str, _Score] = {}
    for _, image, location, score in matches:
        best_by_location[location] = max(score, best_by_location.get(location, score))
        for path in (image, get_parent(image)):
            best_by_path[path] = max(score, best_by_path.get(path, score))
    are_unrelated = cache(_are_unrelated)
    for record, image, location, score in matches:
        directory = get_parent(image)
        best = best_by_location[location]
        if score < best and score < best_by_path[image]:
            record.image = None
        elif has_file_per_image and score[1:] < best_by_path[directory][1:]:
            # Other labels are closer to this image directory.
            has_closer_images = score < best and score[1:] < best[1:]
            if has_closer_images or are_unrelated(location, directory):
                record.image = None


def _reject_substitute_matches(matches: list[_Match]) -> None:
    """Keep a missing `cam2/7.jpg` from matching `cam1/7.jpg`, and a missing `7.png` a listed `7.jpg`."""
    max_shared_depths: dict[tuple[str, str], int] = {}
    exact_matches = set()
    for record, image, location, score in matches:
        key = location, get_parent(record.image_names[0])
        max_shared_depths[key] = max(score[0], max_shared_depths.get(key, 0))
        if get_name(record.image_names[0]) == get_name(image):
            exact_matches.add((location, image))
    for record, image, location, score in matches:
        name = record.image_names[0]
        has_other_suffix = get_suffix(name) in IMAGE_SUFFIXES and get_suffix(name) != get_suffix(image)
        has_other_directory = score[0] <= 0 < max_shared_depths[location, get_parent(name)]
        if has_other_directory or has_other_suffix and (location, image) in exact_matches:
            record.image = None


def _are_unrelated(label_directory: str, image_directory: str) -> bool:
    """Return whether the directories are not nested and have disjoint names, such as `cats` and `dogs`."""
    outer, inner = sorted((label_directory, image_directory), key=len)
    label_words = set(get_specific_words(get_name(label_directory)))
    image_words = set(get_specific_words(get_name(image_directory)))
    are_specific = bool(label_words and image_words)
    return are_specific and label_words.isdisjoint(image_words) and not inner.startswith(f"{outer}/")


def _get_index_keys(image: str) -> set[str]:
    stem = get_stem(image)
    return {fold_case(stem), fold_case(decode_file_name(stem))} if "%" in stem else {fold_case(stem)}


def _get_lookup_keys(name: str) -> Iterator[str]:
    """Yield the stems under which the recorded `name` is looked up, the literal one first."""
    for variant in (name, decode_file_name(name)):
        file_name = get_name(variant)
        is_image = get_suffix(file_name) in IMAGE_SUFFIXES or is_unsupported_image(file_name)
        yield fold_case(get_stem(file_name) if is_image else file_name)
        # The stem itself may end in an image suffix, as in `a.jpg.png`.
        yield fold_case(file_name)


class _ImageIndex:
    """Image paths by case-folded stem."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        self._by_group: dict[tuple[str, str], list[str]] = {}
        self._score_directory = cache(_score_directory)
        self._get_group = cache(_get_group)
        for image in images:
            for stem in _get_index_keys(image):
                self._by_stem.setdefault(stem, []).append(image)
                self._by_group.setdefault((self._get_group(get_parent(image)), stem), []).append(image)

    def find_image(self, record: ImageRecord, location: str) -> tuple[str | None, _Score]:
        """Return the best image for `record` and its score. A recorded absolute path is the fallback."""
        if record.exact_image:
            return record.exact_image, _EXACT_SCORE
        for name_index, name in enumerate(record.image_names):
            stem = next(filter(self._by_stem.__contains__, _get_lookup_keys(name)), "")
            recorded_directory = get_parent(decode_file_name(name))
            candidates = self._by_stem.get(stem, [])
            if len(candidates) > _MAX_RANKED_CANDIDATES:
                group = self._get_group(recorded_directory or location)
                candidates = self._by_group.get((group, stem), candidates)
            if candidates:
                image = self._select_image(candidates, record, name, location)
                score = self._score_directory(get_parent(image), recorded_directory, location)
                return image, (-1, *score[1:]) if name_index else score
        for name in (*record.image_names, *map(decode_file_name, record.image_names)):
            is_local = os.path.isabs(name) and not name.startswith("//")
            if is_local and get_suffix(name) in IMAGE_SUFFIXES and is_file(name) and is_input_image(name):
                return name, (-1, 0, 0)
        return None, (0, 0, 0)

    def _select_image(self, candidates: list[str], record: ImageRecord, name: str, location: str) -> str:
        if len(candidates) == 1:
            return candidates[0]
        decoded = decode_file_name(name)

        def rank_image(image: str) -> tuple[_Score, bool, bool, bool, bool, int]:
            directory = get_parent(image)
            return (
                self._score_directory(directory, get_parent(decoded), location),
                not is_unsupported_image(image),
                get_name(name) in (get_name(image), get_stem(image)),
                fold_case(get_name(image)) in (fold_case(get_name(name)), fold_case(get_name(decoded))),
                directory == location or bool(IMAGE_DIRECTORY_PATTERN.search(get_name(directory))),
                -image.count("/"),
            )

        first, second = sorted(candidates, key=rank_image, reverse=True)[:2]
        if rank_image(first) == rank_image(second) and not record.error and not is_unsupported_image(first):
            raise RcnnError(
                f"The labels of '{name}' in {record.label_file} could belong to {first} or to {second}. "
                "Rename one of the two, or move it out of the dataset."
            )
        return first


def _score_directory(image_directory: str, recorded_directory: str, location: str) -> _Score:
    image_parts = image_directory.split("/")
    label_parts = location.split("/")
    decoded_parts = fold_case(decode_file_name(image_directory)).split("/")
    recorded_parts = fold_case(recorded_directory).split("/") if recorded_directory else []
    depth = count_common_parts(image_parts, label_parts)
    shared_words = _tokenize_names(image_parts[depth:]) & _tokenize_names(label_parts[depth:])
    return count_common_parts(decoded_parts[::-1], recorded_parts[::-1]), depth, len(shared_words)


def _tokenize_names(names: list[str]) -> set[str]:
    """Return tokens that relate `instances_val2017` to `val2017`, `valid` to `val`, `cats_xml` to `cats`."""
    words = {word for name in map(fold_case, names) for word in (name, *re.split(r"[\W_]+", name))}
    splits = {f"split {split.replace('valid', 'val')}" for split in map(parse_split_name, names) if split}
    return (words | splits) - {""}


def _get_group(directory: str) -> str:
    """Return the last non-generic component: `video7` for `video7/labels` and for `images/video7`."""
    parts = reversed(fold_case(directory).split("/"))
    return next((part for part in parts if not _GENERIC_DIRECTORY.fullmatch(part)), "")
