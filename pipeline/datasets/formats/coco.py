"""COCO JSON: the images, categories and annotations of a split in one file, with `[x, y, w, h]` boxes."""

from typing import Any

from rcnn.datasets.files import LabelError, NotLabelsError, read_json
from rcnn.datasets.formats import parsing
from rcnn.datasets.formats.base import (
    DUPLICATE_CLASS,
    ImageRecord,
    LabelSource,
    ParsedLabels,
    read_multi_image_files,
)
from rcnn.datasets.formats.yolo_config import declares_classes, get_notes_path
from rcnn.datasets.paths import get_name
from rcnn.datasets.types import Box, LabeledObject, Problem

SUFFIXES = (".json",)

# The official download has these files beside `instances_*.json`, for the same images.
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
# A normalized box that ends beyond this was probably written as a center and a size, or as two corners.
_MAX_NORMALIZED_EXTENT = 1.05
_FLAG_KEYS = ("difficult", "ignore", "iscrowd")

CocoId = int | str


def read_coco(source: LabelSource) -> ParsedLabels:
    """Read the JSON files of `source`, except those of other COCO tasks and Label Studio's `notes.json`."""
    files = source.select_files(SUFFIXES)
    if files:
        notes_paths = set(map(get_notes_path, filter(declares_classes, source.files)))
        files = [file for file in files if file not in notes_paths]
    if any(get_name(file).startswith("instances_") for file in files):
        files = [file for file in files if not get_name(file).startswith(_OTHER_TASK_PREFIXES)]
    return read_multi_image_files(files, _read_file, target=source.target)


def parse_coco_id(value: Any) -> CocoId:
    """Return an image or category id in canonical form: 7, 7.0 and "7" all give 7."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 else value
    if isinstance(value, int) or isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"{value!r:.40} is not an id")


def parse_coco_box(bbox: Any) -> Box:
    """Return `(x1, y1, x2, y2)` for a list `[x, y, width, height]`, or raise ValueError."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError("its bbox is not [x, y, width, height]")
    return parsing.convert_xywh_box(*map(parsing.parse_number, bbox))


def _read_file(file: str) -> ParsedLabels:
    document = read_json(file, object_hook=_drop_segmentation)
    if isinstance(document, list):
        raise NotLabelsError(file, "it is a list, such as of detections, and not a COCO dataset")
    sections = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    for section in ("images", "annotations", "categories"):
        if not isinstance(sections.get(section), list):
            raise NotLabelsError(file, f"it is not a COCO dataset: it has no list '{section}'")

    labels = ParsedLabels()
    class_names: dict[CocoId, str] = {}
    records: dict[CocoId, ImageRecord] = {}
    used_ids: set[CocoId] = set()
    try:
        # The exception handlers report the current `section` and `index`.
        for index, category in enumerate(sections[section := "categories"]):  # noqa: B007
            name = parsing.parse_class_name("" if category["name"] is None else str(category["name"]))
            if class_names.setdefault(parse_coco_id(category["id"]), name) != name:
                raise ValueError(f"a second category has the id {category['id']}")
        for index, image in enumerate(sections[section := "images"]):  # noqa: B007
            record = _parse_image(file, image)
            if records.setdefault(parse_coco_id(image["id"]), record) is not record:
                raise ValueError(f"a second image has the id {image['id']}")
        for index, annotation in enumerate(sections[section := "annotations"]):
            image_id = parse_coco_id(annotation["image_id"])
            category_id = parse_coco_id(annotation["category_id"])
            if category_id not in class_names:
                raise ValueError(f"its category_id {category_id} is not among the categories")
            if image_id in records:
                records[image_id].objects.append(_parse_annotation(annotation, class_names[category_id]))
                used_ids.add(category_id)
            else:
                detail = f"annotations[{index}], image_id {image_id}"
                labels.problems.append(Problem("Box on an image that is not listed, skipped", file, detail))
    except KeyError as error:
        raise LabelError(file, f"{section}[{index}] has no {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise LabelError(file, f"{section}[{index}] cannot be read: {error}") from None

    labels.records = list(records.values())
    _mark_normalized_boxes(labels, file)
    # Roboflow and other tools add a category 0 that is not a class.
    if 0 not in used_ids and len(class_names) > 1:
        class_names.pop(0, None)
    _declare_classes(labels, file, class_names)
    return labels


def _drop_segmentation(item: dict[str, Any]) -> dict[str, Any]:
    """Discard masks during parsing: they account for most of a COCO file's memory."""
    item.pop("segmentation", None)
    return item


def _parse_image(file: str, image: dict[str, Any]) -> ImageRecord:
    name = str(image.get("file_name") or image.get("coco_url") or image["id"]).strip().replace("\\", "/")
    size = parsing.parse_image_size(image.get("width"), image.get("height"))
    return ImageRecord(file, (name,), recorded_size=size, image_id=parse_coco_id(image["id"]))


def _parse_annotation(annotation: dict[str, Any], label: str) -> LabeledObject:
    area = annotation.get("area")
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    box = parsing.enclose_rotated_box(parse_coco_box(annotation["bbox"]), rotation)
    difficult, ignore, crowd = map(parsing.parse_flag, map(annotation.get, _FLAG_KEYS))
    return LabeledObject(label, box, difficult or ignore, crowd, parsing.parse_number(area) if area else None)


def _mark_normalized_boxes(labels: ParsedLabels, file: str) -> None:
    """Set `is_normalized` on all records if the file's boxes are normalized. Raise if only some are."""
    normalized = [
        record for record in labels.records if parsing.are_normalized(item.box for item in record.objects)
    ]
    if not normalized:
        return
    if not parsing.are_normalized(item.box for record in labels.records for item in record.objects):
        raise LabelError(
            file,
            f"the boxes of {normalized[0].image_names[0]} are fractions of the image size, but others are "
            "in pixels; write every bbox in pixels",
        )
    for record in labels.records:
        if any(max(item.box[2:]) > _MAX_NORMALIZED_EXTENT for item in record.objects):
            raise LabelError(
                file,
                f"its boxes are fractions of the image size, and one of {record.image_names[0]} does not fit "
                "as [left, top, width, height]; write every bbox in that order, in pixels",
            )
        record.is_normalized = True
        # `area` may be normalized or in pixels.
        record.objects = [item._replace(area=None) for item in record.objects]
    labels.problems.append(Problem("COCO boxes in fractions of the image size, scaled to pixels", file))


def _declare_classes(labels: ParsedLabels, file: str, class_names: dict[CocoId, str]) -> None:
    """Set the classes of `labels` in ascending order of id. A repeated name keeps its lowest id."""
    ids: dict[str, CocoId] = {}
    for category_id in sorted(class_names, key=lambda value: (isinstance(value, str), value)):
        if ids.setdefault(class_names[category_id], category_id) != category_id:
            labels.problems.append(Problem(DUPLICATE_CLASS, file, class_names[category_id]))
    labels.classes = list(ids)
    labels.category_ids = {name: value for name, value in ids.items() if isinstance(value, int)}
