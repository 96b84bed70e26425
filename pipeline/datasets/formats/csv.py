"""CSV and TSV: a header and one row per box. Includes the VGG Image Annotator's (VIA) rows of JSON."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

from rcnn.datasets.files import LabelError, NotLabelsError, read_text
from rcnn.datasets.formats import parsing
from rcnn.datasets.formats.base import ImageRecord, LabelSource, ParsedLabels, read_multi_image_files
from rcnn.datasets.split_names import parse_split_name
from rcnn.datasets.types import Box, LabeledObject

SUFFIXES = (".csv", ".tsv")

# The accepted header names per column, in descending priority, in lowercase and without punctuation.
_COLUMN_ALIASES = {
    "file": "filename imagename imagepath filepath imagefile file image img path photo frame imageid",
    "class": "class classname label labelname category categoryname name object classid categoryid",
    "xmin": "xmin minx",
    "ymin": "ymin miny",
    "xmax": "xmax maxx",
    "ymax": "ymax maxy",
    "x0": "x0",
    "y0": "y0",
    "x1": "x1 left bboxx x",
    "y1": "y1 top bboxy y",
    "x2": "x2 right",
    "y2": "y2 bottom",
    "center_x": "xcenter xcentre centerx centrex cx xc",
    "center_y": "ycenter ycentre centery centrey cy yc",
    "box_width": "bboxwidth boxwidth bboxw w width",
    "box_height": "bboxheight boxheight bboxh h height",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "difficult": "difficult",
    "crowd": "iscrowd crowd isgroupof",
    "via_shape": "regionshapeattributes",
    "via_attributes": "regionattributes",
    "split": "split subset set",
}
_VOC_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_XYWH_COLUMNS = ("x1", "y1", "box_width", "box_height")
_CXCYWH_COLUMNS = ("center_x", "center_y", "box_width", "box_height")
_VIA_COLUMNS = ("via_shape", "via_attributes")
# Corner layouts have priority, because beside them `width` and `height` are the image size.
_BOX_LAYOUTS = (
    _VOC_COLUMNS,
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    _CXCYWH_COLUMNS,
    _XYWH_COLUMNS,
    ("xmin", "ymin", "box_width", "box_height"),
    _VIA_COLUMNS,
)
_MAX_HEADER_LINE = 50
_NORMALIZED_NUMBER = re.compile(r"-?0?[.,]|[01]$|1[.,]0|.*[eE]-")
_VIA_CLASS_ATTRIBUTES = ("class", "label", "category")

# A 1-based line number, and the fields by their key in `_COLUMN_ALIASES`.
_Row = tuple[int, dict[str, str]]


class _Header(NamedTuple):
    delimiter: str
    line_number: int
    column_indices: dict[str, int]
    box_columns: tuple[str, ...]


def read_csv(source: LabelSource) -> ParsedLabels:
    """Read the CSV and TSV files of `source`. The header determines the delimiter and the box format."""
    return read_multi_image_files(source.select_files(SUFFIXES), _read_file, target=source.target)


def _read_file(file: str) -> ParsedLabels:
    text = read_text(file)
    header = _find_header(file, text)
    rows = list(_iterate_rows(file, text, header))
    if header.box_columns is _VIA_COLUMNS:
        return ParsedLabels(_parse_via_rows(file, rows))
    return ParsedLabels(_parse_box_rows(file, rows, header.box_columns))


def _find_header(file: str, text: str) -> _Header:
    lines = islice(io.StringIO(text[:100_000], newline=None), _MAX_HEADER_LINE)
    for (line_number, line), delimiter in product(enumerate(lines, 1), ",;\t|"):
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [re.sub(r"\(.*\)|[\W_]", "", field.lower()) for field in fields]
        indices = {}
        for key, aliases in _COLUMN_ALIASES.items():
            if alias := next(filter(names.__contains__, aliases.split()), None):
                indices[key] = names.index(alias)
        box_columns = next(filter(set(indices).issuperset, _BOX_LAYOUTS), None)
        if not box_columns:
            continue
        location = f"its header (line {line_number})"
        required = ("file",) if box_columns is _VIA_COLUMNS else ("file", "class")
        if not set(indices).issuperset(required):
            raise LabelError(file, f"{location} needs a filename and a class column")
        if any(names.count(names[indices[key]]) > 1 for key in (*required, *box_columns)):
            raise LabelError(file, f"{location} names a column twice")
        if "box_width" in box_columns and indices.get("width") == indices["box_width"]:
            if indices.keys() & {"xmax", "ymax", "x2", "y2"}:
                raise LabelError(file, f"{location} needs all of xmin, ymin, xmax, ymax")
            del indices["width"]
        return _Header(delimiter, line_number, indices, box_columns)
    raise NotLabelsError(file, "it has no header row such as filename,class,xmin,ymin,xmax,ymax")


def _iterate_rows(file: str, text: str, header: _Header) -> Iterator[_Row]:
    """Yield the rows after the header, except empty rows, comments and repeats of the header."""
    offset = header.line_number - 1
    lines = islice(io.StringIO(text, newline=None), offset, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        header_fields = next(reader)
        for fields in reader:
            line_number = offset + reader.line_num
            if any(field.strip() for field in fields[len(header_fields) :]):
                reason = f"line {line_number} has more cells than the header; quote its '{header.delimiter}'"
                raise LabelError(file, reason)
            padded = fields + [""] * (len(header_fields) - len(fields))
            row = {key: padded[index].strip() for key, index in header.column_indices.items()}
            is_comment = len(fields) == 1 and fields[0].startswith("#")
            if any(row.values()) and fields != header_fields and not is_comment:
                yield line_number, row
    except csv.Error as error:
        raise LabelError(file, f"line {offset + reader.line_num} is not CSV ({error})") from None


def _parse_box_rows(file: str, rows: list[_Row], box_columns: tuple[str, ...]) -> list[ImageRecord]:
    coordinates = [row[key] for _, row in rows for key in box_columns if row[key]]
    _reject_thousands_separators(file, coordinates)
    is_normalized = bool(coordinates) and all(map(_NORMALIZED_NUMBER.match, coordinates))
    if is_normalized and box_columns is _XYWH_COLUMNS:
        raise LabelError(
            file,
            "its x and y, in fractions of the image size, could be a box's corner or its center; "
            "use the columns xmin, ymin, xmax and ymax instead",
        )
    records: dict[tuple[str, str], ImageRecord] = {}
    for line_number, row in rows:
        name = row["file"].replace("\\", "/")
        split = row.get("split", "").lower()
        if (name, split) not in records:
            size = parsing.parse_image_size(row.get("width"), row.get("height"))
            splits = (parse_split_name(split) or split,) if split else ()
            records[name, split] = ImageRecord(file, (name,), [], size, is_normalized, splits)
        try:
            if not name:
                raise ValueError("it names no image")
            # A row with only a file name lists a background image.
            if row["class"] or any(row[key] for key in box_columns):
                box = _parse_box(row, box_columns, is_normalized)
                flags = parsing.parse_flag(row.get("difficult")), parsing.parse_flag(row.get("crowd"))
                label = parsing.parse_class_name(row["class"])
                records[name, split].objects.append(LabeledObject(label, box, *flags))
        except ValueError as error:
            raise LabelError(file, f"line {line_number}: {error}") from None
    return list(records.values())


def _reject_thousands_separators(file: str, coordinates: list[str]) -> None:
    """Raise for a number such as 1,234, unless another one shows that its separator is a decimal mark."""
    for separator in ".,":
        values = [value for value in coordinates if separator in value]
        if values and all(re.fullmatch(r"[1-9]\d?[.,]\d{3}", value) for value in values):
            raise LabelError(file, f"'{values[0]}' could be thousands or a decimal; remove the separators")


def _parse_box(row: dict[str, str], box_columns: tuple[str, ...], is_normalized: bool) -> Box:
    x1, y1, x2, y2 = values = [parsing.parse_number(row[key]) for key in box_columns]
    if box_columns is _CXCYWH_COLUMNS:
        return parsing.convert_cxcywh_box(*values)
    if "box_width" in box_columns:
        return parsing.convert_xywh_box(*values)
    if box_columns is _VOC_COLUMNS and not is_normalized:
        return parsing.convert_voc_box(*values)
    return x1, y1, x2, y2


def _parse_via_rows(file: str, rows: list[_Row]) -> list[ImageRecord]:
    records: dict[str, ImageRecord] = {}
    for line_number, row in rows:
        name = row["file"].replace("\\", "/")
        record = records.setdefault(name, ImageRecord(file, (name,)))
        try:
            # An empty shape lists a background image.
            if shape := json.loads(row["via_shape"]):
                label = _parse_via_label(json.loads(row["via_attributes"]))
                record.objects.append(LabeledObject(label, _parse_via_shape(shape)))
        except KeyError as error:
            raise LabelError(file, f"line {line_number}: its shape has no {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise LabelError(file, f"line {line_number}: {error}") from None
    return list(records.values())


def _parse_via_label(attributes: dict[str, Any]) -> str:
    values = [value for key, value in attributes.items() if key.lower() in _VIA_CLASS_ATTRIBUTES]
    values = values or list(attributes.values())
    if len(values) == 1 and isinstance(values[0], dict):  # a checkbox attribute
        values = [option for option, is_checked in values[0].items() if is_checked]
    if len(values) != 1:
        raise ValueError("a region needs one class: give it an attribute named `class` with one value")
    return parsing.parse_class_name(str(values[0]))


def _parse_via_shape(shape: dict[str, Any]) -> Box:
    if shape["name"] == "rect":
        values = [parsing.parse_number(shape[key]) for key in ("x", "y", "width", "height")]
        return parsing.convert_xywh_box(*values)
    if shape["name"] not in ("polygon", "polyline"):
        raise ValueError(f"its shape is a {shape['name']}, and only rectangles and polygons are read")
    xs, ys = (list(map(parsing.parse_number, shape[key])) for key in ("all_points_x", "all_points_y"))
    return min(xs), min(ys), max(xs), max(ys)
