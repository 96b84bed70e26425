"""Conversion of recorded boxes to valid boxes in the upright image. Every change is reported as a problem.

A `header` is `(stored width, stored height, EXIF orientation)`, as `images.header.read_header` returns it.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rcnn.datasets.formats.base import ImageRecord
from rcnn.datasets.images.header import get_upright_size
from rcnn.datasets.types import Box, LabeledObject, Problem

# Converters between label formats move a coordinate by up to this many pixels.
COORDINATE_TOLERANCE = 2
# A box that exceeds its image by no more than this many pixels is clipped without a warning.
_ROUNDING_TOLERANCE = 0.05
_AMBIGUOUS_ORIENTATION = (
    "Labels do not show whether the tool applied the EXIF orientation, boxes taken to refer to the upright "
    "image (if the tool ignored it, remove the image's orientation tag)"
)


def infer_header(record: ImageRecord) -> tuple[int, int, int]:
    """Return a header for a missing image: the recorded size, or else one that contains every box."""
    width, height = record.recorded_size or _get_box_extent(record)
    return max(math.ceil(width), 1), max(math.ceil(height), 1), 1


def was_downscaled(record: ImageRecord, header: Sequence[int]) -> bool:
    """Return whether the boxes prove that the image was scaled down after it was labeled."""
    width, height = get_upright_size(*header)
    if not record.recorded_size or not _has_larger_recorded_size(record, width, height):
        return False
    return _boxes_fit(record, *record.recorded_size) and not _boxes_fit(record, width * 1.05, height * 1.05)


def repair_objects(
    record: ImageRecord, header: Sequence[int], problems: list[Problem], *, images_were_downscaled: bool
) -> tuple[LabeledObject, ...]:
    """Return the distinct objects of `record` in pixels of the upright image, and append to `problems`.

    With `images_were_downscaled`, boxes are scaled from a proportionally larger recorded size.
    """

    def report_problem(kind: str, detail: str) -> None:
        prefix = "" if record.label_file.endswith((".xml", ".txt")) else f"{record.image_names[0]}: "
        problems.append(Problem(kind, record.label_file, prefix + detail))

    stored_size = tuple(header[:2])
    orientation = header[2]
    width, height = size = get_upright_size(*header)
    objects = list(dict.fromkeys(record.objects))
    if len(objects) < len(record.objects):
        report_problem("Repeated box, counted once", f"{len(record.objects) - len(objects)} removed")
    if objects and _is_orientation_ambiguous(record, header):
        report_problem(_AMBIGUOUS_ORIENTATION, f"orientation {orientation}")
    needs_rotation = record.recorded_size == stored_size != size
    if record.is_normalized:
        objects = _scale_objects(objects, *(stored_size if needs_rotation else size))
    if needs_rotation:
        objects = [item._replace(box=_rotate_box(item.box, header)) for item in objects]
        report_problem("Labeled without the EXIF rotation, boxes rotated", f"orientation {orientation}")
    elif record.recorded_size and record.recorded_size != size and not record.is_normalized:
        recorded_width, recorded_height = record.recorded_size
        sizes = f"{recorded_width:g}x{recorded_height:g} recorded, {width}x{height} actual"
        if images_were_downscaled and _has_larger_recorded_size(record, width, height):
            objects = _scale_objects(objects, width / recorded_width, height / recorded_height)
            report_problem("Image scaled down after labeling, boxes scaled with it", sizes)
        else:
            report_problem("Wrong recorded size, boxes unchanged", sizes)
    return tuple(_clip_objects(objects, width, height, report_problem))


def merge_class_spellings(records: list[ImageRecord], problems: list[Problem]) -> None:
    """Rename variants such as `Cat.` to the most frequent spelling. Names of up to 2 characters are kept."""
    counts = Counter(item.label for record in records for item in record.objects)
    most_frequent: dict[str, str] = {}
    renames = {}
    for name in sorted(counts, key=lambda name: (counts[name], name), reverse=True):
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if most_frequent.setdefault(key, name) != name and len(name) > 2:
            renames[name] = most_frequent[key]
    if not renames:
        return
    for record in records:
        for name in sorted({item.label for item in record.objects} & renames.keys()):
            detail = f"{name} as {renames[name]}"
            problems.append(Problem("Class in another spelling, merged", record.label_file, detail))
        record.objects = [item._replace(label=renames.get(item.label, item.label)) for item in record.objects]


def _clip_objects(
    objects: list[LabeledObject], width: int, height: int, report_problem: Callable[[str, str], None]
) -> Iterator[LabeledObject]:
    """Yield the objects with ordered corners inside the image, except those whose box is then empty."""
    for item in objects:
        x1, y1, x2, y2 = item.box
        if 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height:
            yield item
            continue
        ordered = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        left, right = (float(min(max(x, 0), width)) for x in ordered[::2])
        top, bottom = (float(min(max(y, 0), height)) for y in ordered[1::2])
        if x1 == x2 or y1 == y2:
            report_problem("Box with zero area, skipped", item.label)
        elif left == right or top == bottom:
            report_problem("Box entirely outside its image, skipped", item.label)
        else:
            if ordered != item.box:
                report_problem("Box with swapped corners, reordered", item.label)
            excess = max(-ordered[0], -ordered[1], ordered[2] - width, ordered[3] - height)
            if excess > _ROUNDING_TOLERANCE:
                report_problem("Box partly outside its image, clipped", f"{item.label}, by {excess:.4g} px")
            yield item._replace(box=(left, top, right, bottom))


def _is_orientation_ambiguous(record: ImageRecord, header: Sequence[int]) -> bool:
    """Return whether nothing in `record` distinguishes the upright image from the stored pixels."""
    if header[2] == 1:
        return False
    stored_size = header[0], header[1]
    upright_size = get_upright_size(*header)
    if upright_size == stored_size:
        return True
    if record.recorded_size in (upright_size, stored_size):
        return False
    return _boxes_fit(record, *stored_size) or not _boxes_fit(record, *upright_size)


def _has_larger_recorded_size(record: ImageRecord, width: int, height: int) -> bool:
    """Return whether the recorded size is larger than `(width, height)`, with the same aspect ratio."""
    size = record.recorded_size
    if size is None or record.is_normalized or size[0] <= width:
        return False
    return abs(size[1] * width / size[0] - height) <= 1.5


def _boxes_fit(record: ImageRecord, width: float, height: float) -> bool:
    right, bottom = _get_box_extent(record)
    return right <= width + COORDINATE_TOLERANCE and bottom <= height + COORDINATE_TOLERANCE


def _get_box_extent(record: ImageRecord) -> tuple[float, float]:
    boxes = [item.box for item in record.objects] or [(0, 0, 0, 0)]
    return max(max(box[::2]) for box in boxes), max(max(box[1::2]) for box in boxes)


def _scale_objects(objects: list[LabeledObject], scale_x: float, scale_y: float) -> list[LabeledObject]:
    scaled = []
    for item in objects:
        x1, y1, x2, y2 = item.box
        box = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        scaled.append(item._replace(box=box, area=item.area and item.area * scale_x * scale_y))
    return scaled


def _rotate_box(box: Box, header: Sequence[int]) -> Box:
    """Map a box from the stored pixels to the upright image, for the orientations 5 to 8, which swap axes."""
    width, height, orientation = header
    x1, y1, x2, y2 = box
    if orientation in (7, 8):
        x1, x2 = width - x2, width - x1
    if orientation in (6, 7):
        y1, y2 = height - y2, height - y1
    return y1, x1, y2, x2
