"""Parsing of the values that all formats have: numbers, flags, class names and boxes."""

import math
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from rcnn.datasets.types import Box

# A box may extend beyond its image, but a larger coordinate is in pixels or percent.
MAX_NORMALIZED_COORDINATE = 1.5


def parse_number(value: str | float) -> float:
    """Return `value` as a finite float, or raise ValueError. A decimal comma is accepted."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{value!r:.40} is not a number")
    return result


def parse_image_size(width: str | float | None, height: str | float | None) -> tuple[float, float] | None:
    """Return `(width, height)`, or None if either is missing, below 1 or not a number."""
    try:
        size = parse_number(width or 0), parse_number(height or 0)
    except ValueError:
        return None
    return size if min(size) >= 1 else None


def parse_flag(value: object) -> bool:
    """Return whether `value` is a common spelling of true, such as 1, "True" or "yes"."""
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes", "y", "x")


@lru_cache(maxsize=4096)
def parse_class_name(text: str) -> str:
    """Return `text` in Unicode NFC with collapsed whitespace. Raise ValueError if it is blank."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if not name:
        raise ValueError("a class has no name")
    return name


def are_normalized(boxes: Iterable[Box]) -> bool:
    """Return whether `boxes` are fractions of the image size: all are small, and not all are integers."""
    has_fraction = False
    for x1, y1, x2, y2 in boxes:
        if max(abs(x1), abs(y1), abs(x2 - x1), abs(y2 - y1)) > MAX_NORMALIZED_COORDINATE:
            return False
        has_fraction = has_fraction or any(value % 1 for value in (x1, y1, x2, y2))
    return has_fraction


def convert_xywh_box(x: float, y: float, width: float, height: float) -> Box:
    """Return `(x1, y1, x2, y2)` for a top-left corner and a size."""
    return x, y, x + width, y + height


def convert_cxcywh_box(center_x: float, center_y: float, width: float, height: float) -> Box:
    """Return `(x1, y1, x2, y2)` for a center and a size."""
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def convert_voc_box(xmin: float, ymin: float, xmax: float, ymax: float) -> Box:
    """Return `(x1, y1, x2, y2)` for 1-based, inclusive coordinates. Equal coordinates give an empty box."""
    return xmin - (xmin < xmax), ymin - (ymin < ymax), xmax - (xmax < xmin), ymax - (ymax < ymin)


def enclose_rotated_box(box: Box, rotation: str | float | None) -> Box:
    """Return the axis-aligned box around `box` rotated about its center by CVAT's `rotation`, in degrees."""
    try:
        angle = math.radians(parse_number(rotation) % 180) if rotation else 0.0
    except ValueError:
        raise ValueError(f"`rotation` must be an angle in degrees, got {rotation!r:.40}") from None
    if not angle:
        return box
    x1, y1, x2, y2 = box
    cosine = abs(math.cos(angle))
    sine = abs(math.sin(angle))
    width = round(abs(x2 - x1) * cosine + abs(y2 - y1) * sine, 6)
    height = round(abs(x2 - x1) * sine + abs(y2 - y1) * cosine, 6)
    return convert_cxcywh_box((x1 + x2) / 2, (y1 + y2) / 2, width, height)
