"""PASCAL VOC: one XML file per image, with 1-based inclusive pixel coordinates, and optional split lists."""

import re
from xml.etree import ElementTree

from rcnn.datasets.files import MAX_IMAGE_LABEL_BYTES, LabelError, read_bytes
from rcnn.datasets.formats import parsing
from rcnn.datasets.formats.base import ImageRecord, LabelSource, ParsedLabels
from rcnn.datasets.formats.split_lists import apply_split_lists
from rcnn.datasets.paths import get_name, get_stem, strip_image_suffix
from rcnn.datasets.types import LabeledObject

SUFFIXES = (".xml",)
# About 20,000 objects. This also bounds the nesting depth, and with it the parser's memory.
MAX_TAG_COUNT = 500_000

_COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")
# `<!DOCTYPE name>` alone declares nothing. The second pattern matches UTF-16 of either byte order.
_DTD_PATTERN = re.compile(rb"<!DOCTYPE(?!\s+[\w:.-]+\s*>)")
_UTF16_DOCTYPE = "<!DOCTYPE".encode("utf-16-le")[:-1]


def read_voc(source: LabelSource) -> ParsedLabels:
    """Read every XML file of `source`. An unreadable file gives a record with an `error`."""
    labels = ParsedLabels(list(map(_read_record, source.select_files(SUFFIXES))), has_file_per_image=True)
    if any(not record.error for record in labels.records):
        apply_split_lists(labels, source.files)
    return labels


def _read_record(file: str) -> ImageRecord:
    # The file's stem has priority, because `<filename>` is not updated when files are renamed.
    record = ImageRecord(file, (get_stem(file),))
    try:
        root = _parse_xml(read_bytes(file, max_bytes=MAX_IMAGE_LABEL_BYTES))
        if root.tag != "annotation":
            raise ValueError(f"it is not PASCAL VOC: its root is <{root.tag}>, expected <annotation>")
        name, path = (root.findtext(tag, "").strip().replace("\\", "/") for tag in ("filename", "path"))
        if strip_image_suffix(get_name(name)) == record.image_names[0]:
            names = [get_name(name), path]
        else:
            names = [*record.image_names, name, path]
        record.image_names = tuple(filter(None, names))
        if (size := root.find("size")) is not None:
            record.recorded_size = parsing.parse_image_size(size.findtext("width"), size.findtext("height"))
        record.objects = [item for element in root.iter("object") for item in _parse_objects(element)]
    except LabelError as error:
        record.error = error.reason
    except (ElementTree.ParseError, LookupError) as error:
        record.error = f"it is not valid XML: {error}"
    except ValueError as error:
        record.error = str(error)
    return record


def _parse_xml(content: bytes) -> ElementTree.Element:
    """Return the root element, with all tags in lowercase and without namespaces."""
    if len(content) > MAX_TAG_COUNT and content.count(b"<") > MAX_TAG_COUNT:
        raise ValueError(f"it is over the limit of {MAX_TAG_COUNT:,} tags")
    content = content.lstrip()
    # defusedxml's parser is pure Python and several times slower, so it parses only what may have a DTD.
    if _DTD_PATTERN.search(content) or _UTF16_DOCTYPE in content:
        from defusedxml.ElementTree import DTDForbidden, fromstring

        try:
            root = fromstring(content, forbid_dtd=True)
        except DTDForbidden:
            raise ValueError("its DOCTYPE can declare entities, which is not allowed; remove it") from None
    else:
        root = ElementTree.fromstring(content)
    if not content.islower() or b"xmlns" in content:
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _parse_objects(element: ElementTree.Element) -> list[LabeledObject]:
    """Return one object per direct `<bndbox>` child of an `<object>`. The boxes of its parts are ignored."""
    label = parsing.parse_class_name(element.findtext("name", ""))
    boxes = [[box.findtext(tag, "") for tag in _COORDINATE_TAGS] for box in element.findall("bndbox")]
    if not boxes or not all(map(all, boxes)):
        raise ValueError(f"a '{label}' has no <bndbox> with xmin, ymin, xmax and ymax")
    difficult = parsing.parse_flag(element.findtext("difficult"))
    rotation = _find_rotation(element)
    converted = [parsing.convert_voc_box(*map(parsing.parse_number, box)) for box in boxes]
    return [LabeledObject(label, parsing.enclose_rotated_box(box, rotation), difficult) for box in converted]


def _find_rotation(element: ElementTree.Element) -> str | None:
    """Return the value of the object's CVAT attribute `rotation`."""
    for attributes in element.findall("attributes"):
        for attribute in attributes:
            if attribute.findtext("name", "").strip() == "rotation":
                return attribute.findtext("value")
    return None
