"""YOLO: one text file per image, with normalized `class cx cy w h` rows. Classes are in `yolo_config`."""

import os
import re
from collections import Counter
from functools import cache

from rcnn.datasets.files import (
    MAX_IMAGE_LABEL_BYTES,
    LabelError,
    NotLabelsError,
    is_file,
    list_directory,
    read_lines,
)
from rcnn.datasets.formats import yolo_config
from rcnn.datasets.formats.base import DUPLICATE_CLASS, UNREAD_FILE, ImageRecord, LabelSource, ParsedLabels
from rcnn.datasets.formats.parsing import MAX_NORMALIZED_COORDINATE, convert_cxcywh_box, parse_number
from rcnn.datasets.formats.split_lists import apply_split_lists, is_in_image_sets, is_named_after_split
from rcnn.datasets.paths import (
    count_common_parts,
    fold_case,
    get_name,
    get_parent,
    get_stem,
    get_suffix,
    strip_image_suffix,
)
from rcnn.datasets.types import Box, LabeledObject, Problem

SUFFIXES = (".txt", *yolo_config.YAML_SUFFIXES, *yolo_config.CLASS_LIST_SUFFIXES)

_DOCUMENTATION_STEM = re.compile(r"readme.*|licen[cs]e", re.IGNORECASE)


def read_yolo(source: LabelSource) -> ParsedLabels:
    """Read the text files of `source`, and those of the images that its data.yaml lists elsewhere."""
    try:
        labels = _read_labels(source)
    except NotLabelsError as error:
        labels = ParsedLabels(problems=[Problem(UNREAD_FILE, error.file, error.reason)])
    labels.selector = next(filter(yolo_config.declares_classes, source.files), "")
    return labels


def get_label_paths(image: str) -> list[str]:
    """Return the conventional paths of an image's label file: beside it, and in `labels` for `images`."""
    sibling = strip_image_suffix(image) + ".txt"
    return [sibling, "/labels/".join(sibling.rsplit("/images/", 1))]


def drop_misplaced_records(labels: ParsedLabels) -> None:
    """Remove records outside a listed image's conventional label directory, if that directory has labels.

    Such files are usually predictions that Ultralytics saved inside the dataset.
    """
    directories = {fold_case(get_parent(record.label_file)) for record in labels.records if not record.error}
    misplaced = set()
    for record in labels.records:
        if record.image and record.image in labels.listed_images:
            expected = {fold_case(get_parent(path)) for path in get_label_paths(record.image)} & directories
            if expected and fold_case(get_parent(record.label_file)) not in expected:
                misplaced.add(record.label_file)
    labels.records = [record for record in labels.records if record.label_file not in misplaced]
    kind = "Label file outside its split's directory, skipped"
    labels.problems += [Problem(kind, file) for file in sorted(misplaced)]


def _read_labels(source: LabelSource) -> ParsedLabels:
    labels = ParsedLabels(has_file_per_image=True)
    files = source.files
    if config := yolo_config.find_data_yaml(files):
        labels.listed_images = yolo_config.list_split_images(config, labels.problems)
        external_images = labels.listed_images.keys() - set(source.images)
        paths = [path for image in external_images for path in get_label_paths(image) if is_file(path)]
        files = sorted({*files, *source.filter_files(paths)})
    class_lists = list(filter(yolo_config.is_class_list, files))
    find_class_names = cache(lambda path: _find_class_names(path, class_lists, config, source.directory))
    get_image_stems = cache(lambda: set(map(get_stem, (*source.images, *labels.listed_images))))

    names_by_file: dict[str, dict[int, str]] = {}
    for file in filter(_is_label_file, files):
        stem = get_stem(file)
        record = ImageRecord(file, (stem,), is_normalized=True)
        try:
            rows = _read_rows(file, has_keypoints=bool(config and config.has_keypoints))
        except LabelError as error:
            rows = []
            record.error = error.reason
        # test.txt may be a split list, or the labels of test.jpg.
        is_ambiguous = not rows and (is_named_after_split(file) or _DOCUMENTATION_STEM.fullmatch(stem))
        if is_ambiguous and (record.error or stem not in get_image_stems()):
            continue
        labels.records.append(record)
        if not rows:
            continue
        if not (declaration := find_class_names(get_parent(file))):
            raise NotLabelsError(file, "YOLO labels need a classes.txt or data.yaml that names the classes")
        class_file, names = declaration
        names_by_file[class_file] = names
        for class_id, box in rows:
            if class_id not in names:
                raise LabelError(file, f"its class id {class_id} (0-based) is not named in {class_file}")
            record.objects.append(LabeledObject(names[class_id], box))

    labels.classes = list(dict.fromkeys(name for names in names_by_file.values() for name in names.values()))
    for class_file, names in names_by_file.items():
        duplicates = [name for name, count in Counter(names.values()).items() if count > 1]
        labels.problems += [Problem(DUPLICATE_CLASS, class_file, name) for name in duplicates]
    if names_by_file and not labels.listed_images:
        apply_split_lists(labels, files)
    return labels


def _is_label_file(file: str) -> bool:
    return get_suffix(file) == ".txt" and not yolo_config.is_class_list(file) and not is_in_image_sets(file)


def _find_class_names(
    directory: str, class_lists: list[str], config: yolo_config.DataYaml | None, root: str
) -> tuple[str, dict[int, str]] | None:
    """Return the file that declares the classes for the labels in `directory`, and the names by id."""

    def rank_class_list(file: str) -> tuple[int, int, bool]:
        depth = count_common_parts(directory.split("/"), file.split("/"))
        return depth, -file.count("/"), get_name(file).lower() == "classes.txt"

    # labelImg writes one list per directory, in order of first use.
    nearest = max(class_lists, key=rank_class_list, default="")
    if config:
        if nearest and f"{directory}/".startswith(get_parent(nearest) + "/"):
            _validate_class_order(nearest, config)
        return config.file, config.class_names
    if nearest:
        return nearest, yolo_config.read_class_list(nearest)
    # `root` may be a part of a dataset, such as `test` or `labels/test`.
    for ancestor in (os.path.dirname(root), os.path.dirname(os.path.dirname(root))):
        files = list_directory(ancestor, recursive=False).files
        if config := yolo_config.find_data_yaml(files):
            return config.file, config.class_names
        if class_list := next(filter(yolo_config.is_class_list, files), None):
            return class_list, yolo_config.read_class_list(class_list)
    return None


def _validate_class_order(class_list: str, config: yolo_config.DataYaml) -> None:
    try:
        names = yolo_config.read_class_list(class_list)
    except LabelError:
        return
    declared_names = set(config.class_names.values())
    for class_id, name in names.items():
        if name in declared_names and config.class_names.get(class_id) != name:
            raise LabelError(
                class_list,
                f"it gives '{name}' another id than {config.file} does. "
                "Pass the file that the labels were made with as --data, or remove the other",
            )


def _read_rows(file: str, *, has_keypoints: bool) -> list[tuple[int, Box]]:
    """Return `(class id, normalized box)` per row. Commas are delimiters only if a row has no others."""
    rows = []
    for line_number, line in enumerate(read_lines(file, max_bytes=MAX_IMAGE_LABEL_BYTES), 1):
        fields = [field.strip(',"') for field in re.split(r"[\s;|]+", line.partition("#")[0])]
        fields = list(filter(None, fields))
        if len(fields) == 1:
            fields = [field.strip('"') for field in fields[0].split(",")]
        try:
            if fields:
                class_id, *values = map(parse_number, fields)
                if not class_id.is_integer():
                    raise ValueError("a row must start with an integer class id")
                rows.append((int(class_id), _convert_box(values[:4] if has_keypoints else values)))
        except ValueError as error:
            raise LabelError(file, f"line {line_number}: {error}") from None
    return rows


def _convert_box(values: list[float]) -> Box:
    """Convert a center and a size, or the `x y` points of a polygon or a rotated box."""
    if len(values) == 5:
        raise ValueError("it has a sixth value, as detections do; expected `class x y width height`")
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is neither `class x y width height` nor a class and a polygon's points")
    if (largest := max(map(abs, values))) > MAX_NORMALIZED_COORDINATE:
        raise ValueError(f"{largest:g} is not a fraction of the image size")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return convert_cxcywh_box(*values)
