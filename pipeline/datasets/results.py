"""Reading of detections in the COCO results format, from rcnn or any other detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.datasets.files import LabelError, read_json
from rcnn.datasets.formats.coco import CocoId, parse_coco_box, parse_coco_id
from rcnn.datasets.formats.parsing import are_normalized, parse_number
from rcnn.datasets.paths import decode_file_name, get_name
from rcnn.datasets.types import Box, Dataset, Sample
from rcnn.stages.ops.boxes import as_boxes, box_iou

_IOU_THRESHOLD = 0.5
# Unless the ids themselves indicate an offset, it must explain this many objects, and this many times as
# many as the unshifted ids do.
_MIN_OBJECT_COUNT = 10
_MIN_AGREEMENT_RATIO = 4

# `(category_id, box, score)` per image id.
_NumberedDetections = dict[CocoId, list[tuple[int, Box, float]]]


def read_coco_results(
    path: Path, dataset: Dataset, samples: Sequence[Sample]
) -> dict[CocoId, list[tuple[str, Box, float]]]:
    """Return `(label, (x1, y1, x2, y2), score)` per `Sample.image_id` that has detections.

    `samples` are the evaluated images of `dataset`. A row's `file_name` and `category_name`, which rcnn
    exports, override its ids. Splits may reuse ids, so a row that names an image outside `samples`
    is keyed by that name. An unknown category gets a label outside `dataset.classes`, such as "category 91".
    Normalized boxes, and category ids that are offset by one from the dataset's, raise `LabelError`.
    """
    file = str(path)
    rows = read_json(file)
    if not isinstance(rows, list):
        raise LabelError(file, "COCO results are a list of {image_id, category_id, bbox, score}")
    labels: dict[CocoId, str] = {category_id: name for name, category_id in dataset.category_ids.items()}
    resolver = _ImageIdResolver(dataset, samples)
    detections: dict[CocoId, list[tuple[str, Box, float]]] = {}
    numbered: _NumberedDetections = {}
    for index, row in enumerate(rows):
        try:
            category = parse_coco_id(row["category_id"])
            label = row.get("category_name") or labels.get(category)
            label = label or (category if category in dataset.category_ids else f"category {category}")
            box = parse_coco_box(row["bbox"])
            if box[2] < box[0] or box[3] < box[1]:
                raise ValueError("its bbox, [x, y, width, height], has a negative size")
            image_id = resolver.resolve_row(row)
            score = parse_number(row["score"])
            detections.setdefault(image_id, []).append((str(label), box, score))
            if isinstance(category, int) and not row.get("category_name"):
                numbered.setdefault(image_id, []).append((category, box, score))
        except KeyError as error:
            raise LabelError(file, f"detection {index} has no {error}") from None
        except (ValueError, TypeError) as error:
            raise LabelError(file, f"detection {index} is invalid: {error}") from None
    if are_normalized(box for image_rows in detections.values() for _, box, _ in image_rows):
        raise LabelError(file, "its boxes are fractions of the image size; write every bbox in pixels")
    if offset := _find_category_offset(numbered, samples, dataset.category_ids):
        name, category_id = next(iter(dataset.category_ids.items()))
        remedy = "Add 1 to" if offset < 0 else "Subtract 1 from"
        raise LabelError(
            file,
            f"its category ids are offset by {offset:+d} from the dataset's, where '{name}' is "
            f"{category_id}. {remedy} every category_id, or give each row a category_name",
        )
    return detections


class _ImageIdResolver:
    """Maps a row's `file_name` or `image_id` to its key in the result of `read_coco_results`."""

    def __init__(self, dataset: Dataset, samples: Sequence[Sample]) -> None:
        self._root = dataset.root
        self._by_id: dict[CocoId, set[CocoId]] = {}
        self._by_name: dict[str, set[CocoId]] = {}
        evaluated_paths = {sample.path for sample in samples}
        for sample in dataset.samples:
            self._by_id.setdefault(parse_coco_id(sample.image_id), set()).add(sample.image_id)
            key = sample.image_id if sample.path in evaluated_paths else sample.name
            for name in (sample.name, get_name(sample.name)):
                self._by_name.setdefault(name, set()).add(key)

    def resolve_row(self, row: dict[str, Any]) -> CocoId:
        """Return the key for `row`. Raise ValueError unless it identifies exactly one image."""
        matches = id_matches = self._by_id.get(parse_coco_id(row["image_id"]), set())
        if name := str(row.get("file_name", "")):
            decoded = decode_file_name(name)
            variants = name, decoded, get_name(name), get_name(decoded)
            matches = next(filter(None, map(self._by_name.get, variants)), set())
        if len(matches) > 1:
            matches = matches & (id_matches & {row["image_id"]} or id_matches)
        if len(matches) != 1:
            raise ValueError(f"the image {name or row['image_id']!r} is not in {self._root}")
        return next(iter(matches))


def _find_category_offset(
    detections: _NumberedDetections, samples: Sequence[Sample], category_ids: Mapping[str, int]
) -> int:
    """Return the offset (-1, 0 or 1) of the category ids in `detections` from `category_ids`.

    An offset must explain the classes of the localized objects better than no offset does. A detector that is
    merely inaccurate, or predicts few classes, gives 0.
    """
    pairs = _pair_category_ids(detections, samples, category_ids)
    known_ids = set(category_ids.values())
    used_ids = {row[0] for rows in detections.values() for row in rows}
    correct_count = sum(predicted == expected for predicted, expected in pairs)
    for offset in (-1, 1):
        explained = [expected for predicted, expected in pairs if predicted - offset == expected]
        if len(explained) <= correct_count:
            continue
        all_ids_shift = all(category_id - offset in known_ids for category_id in used_ids)
        if all_ids_shift and not used_ids <= known_ids:
            return offset
        # One class mistaken for the next is an ordinary confusion.
        if len(set(explained)) < 2:
            continue
        is_unanimous = all_ids_shift and len(explained) == len(pairs)
        required_count = max(_MIN_OBJECT_COUNT, _MIN_AGREEMENT_RATIO * correct_count, len(pairs) / 2)
        if is_unanimous or len(explained) >= required_count:
            return offset
    return 0


def _pair_category_ids(
    detections: _NumberedDetections, samples: Sequence[Sample], category_ids: Mapping[str, int]
) -> list[tuple[int, int]]:
    """Return `(predicted id, expected id)` per object and the highest-scoring detection that overlaps it."""
    pairs = []
    for sample in samples:
        rows = sorted(detections.get(sample.image_id, ()), key=lambda row: -row[2])
        objects = [item for item in sample.objects if not item.crowd]
        if not rows or not objects:
            continue
        ious = box_iou(as_boxes([item.box for item in objects]), as_boxes([row[1] for row in rows]))
        for item, is_match in zip(objects, ious >= _IOU_THRESHOLD, strict=True):
            if is_match.any():
                pairs.append((rows[np.argmax(is_match)][0], category_ids[item.label]))
    return pairs
