"""Export of detections as label files, for correction in a labeling tool. No existing file is replaced."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args
from xml.etree import ElementTree

from rcnn.datasets.files import EXPORT_MANIFEST
from rcnn.datasets.paths import fold_case, get_output_names
from rcnn.files import digest_bytes
from rcnn.stages.common.errors import RcnnError

ExportFormat = Literal["coco", "voc", "yolo"]

COCO_RESULTS = "detections.json"
COCO_INSTANCES = "instances.json"
CLASS_LIST = "classes.txt"
# Characters that XML 1.0 forbids, or that would break a line of a class list.
_INVALID_CHARACTER = re.compile("[\x00-\x1f\x85\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class ImageResult(NamedTuple):
    """The N detections of one image. `boxes` is `(N, 4)`: `[x1, y1, x2, y2]` in pixels of the image."""

    path: Path
    width: int
    height: int
    boxes: Sequence[Sequence[float]]
    labels: Sequence[str]
    scores: Sequence[float]


class _OutputFile(NamedTuple):
    # The path relative to the output directory.
    name: str
    text: str
    # The images that the file labels.
    images: Sequence[Path] = ()


def validate_label_destination(
    format: ExportFormat,
    directory: Path,
    image_paths: Sequence[Path],
    classes: Sequence[str],
    inputs: Sequence[Path] = (),
) -> list[str]:
    """Return the names of the files that `write_labels` would write, or raise its `RcnnError`."""
    if format not in get_args(ExportFormat):
        raise RcnnError(f"The label format must be coco, voc or yolo, got '{format}'.")
    images = list(map(_make_absolute, image_paths))
    texts = {"coco": [], "voc": [*classes, *map(str, images)], "yolo": classes}[format]
    if text := next(filter(_INVALID_CHARACTER.search, texts), None):
        raise RcnnError(f"{text!r} contains a character that is invalid in {format} files. Export as coco.")

    if format == "coco":
        names = [COCO_RESULTS, COCO_INSTANCES]
    else:
        suffix = ".xml" if format == "voc" else ".txt"
        names = [os.path.splitext(name)[0] + suffix for name in _get_image_names(images, directory, inputs)]
        # labelImg expects a class list beside each label file.
        class_lists = sorted({Path(name).with_name(CLASS_LIST).as_posix() for name in names})
        sources: dict[str, object] = dict.fromkeys(map(fold_case, class_lists), "the class list")
        for name, image in zip(names, images, strict=True):
            if (source := sources.setdefault(fold_case(name), image)) is not image:
                raise RcnnError(f"{image} and {source} would both be written to {name}. Rename the image.")
        if format == "yolo":
            names += [name for name in class_lists if not _has_same_classes(directory / name, classes)]
    for name in names:
        if os.path.lexists(directory / name):
            raise RcnnError(f"{directory / name} exists and is never replaced. Choose another directory.")
    for parent in {_make_absolute(directory / name).parent for name in names}:
        existing = next(filter(os.path.lexists, (parent, *parent.parents)))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise RcnnError(f"{existing} is not a writable directory. Choose another.")
    return names


def write_labels(
    format: ExportFormat,
    directory: Path,
    classes: Sequence[str],
    results: Sequence[ImageResult],
    inputs: Sequence[Path] = (),
) -> list[Path]:
    """Write `results` below `directory`, and return the label files. If one write fails, all are undone.

    `inputs` are the user's arguments; `directory` mirrors the layout below the directories among them.
    """
    results = [result._replace(path=_make_absolute(result.path)) for result in results]
    images = [result.path for result in results]
    names = validate_label_destination(format, directory, images, classes, inputs)
    if format == "coco":
        texts = _format_coco(results, classes, _get_image_names(images, directory, inputs))
        files = list(map(_OutputFile, names, texts, ([], images)))
    else:
        files = []
        for name, result in zip(names, results, strict=False):
            text = _format_voc(result) if format == "voc" else _format_yolo(result, classes)
            files.append(_OutputFile(name, text, [result.path]))
        # The remaining names are class lists.
        class_list = "".join(f"{label}\n" for label in classes)
        files += [_OutputFile(name, class_list) for name in names[len(results) :]]
    _write_files(directory, files)
    return [directory / name for name in names]


def _write_files(directory: Path, files: list[_OutputFile]) -> None:
    """Write the manifest first, so that a killed export leaves no file that is read as ground truth."""
    manifest = directory / EXPORT_MANIFEST
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as rollback:
        if manifest.exists():
            rollback.callback(os.truncate, manifest, manifest.stat().st_size)
        else:
            rollback.callback(manifest.unlink, missing_ok=True)
        with open(manifest, "a", encoding="utf-8") as stream:
            for name, text, images in files:
                paths = [image.as_posix() for image in images]
                row = {"file": name, "digest": digest_bytes(text.encode()), "photos": paths}
                stream.write(json.dumps(row) + "\n")
        for name, text, _ in files:
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "x", encoding="utf-8", newline="\n") as stream:
                rollback.callback(path.unlink)
                stream.write(text)
        rollback.pop_all()


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _get_image_names(images: Sequence[Path], directory: Path, inputs: Sequence[Path]) -> list[str]:
    """Return names relative to `directory`. An image inside it keeps its path, so its label is beside it."""
    resolve = cache(Path.resolve)
    roots = _make_absolute(directory), directory.resolve()
    names = get_output_names(images, inputs)
    for index, image in enumerate(images):
        for path, root in zip((image, resolve(image.parent) / image.name), roots, strict=True):
            if path.is_relative_to(root):
                names[index] = path.relative_to(root).as_posix()
                break
    return names


def _has_same_classes(file: Path, classes: Sequence[str]) -> bool:
    return file.is_file() and file.read_bytes().strip().splitlines() == [name.encode() for name in classes]


def _iterate_detections(result: ImageResult) -> Iterator[tuple[Sequence[float], str, float]]:
    return zip(result.boxes, result.labels, result.scores, strict=True)


def _format_voc(result: ImageResult) -> str:
    def add_children(parent: ElementTree.Element, **children: object) -> None:
        for tag, value in children.items():
            ElementTree.SubElement(parent, tag).text = str(value)

    root = ElementTree.Element("annotation")
    add_children(root, folder=result.path.parent.name, filename=result.path.name, path=result.path)
    add_children(ElementTree.SubElement(root, "size"), width=result.width, height=result.height, depth=3)
    for (x1, y1, x2, y2), label, score in _iterate_detections(result):
        element = ElementTree.SubElement(root, "object")
        add_children(element, name=label, truncated=0, difficult=0, score=f"{score:.5f}")
        xmin, ymin, xmax, ymax = (f"{value:.2f}".removesuffix(".00") for value in (x1 + 1, y1 + 1, x2, y2))
        add_children(ElementTree.SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _format_yolo(result: ImageResult, classes: Sequence[str]) -> str:
    lines = []
    for (x1, y1, x2, y2), label, _ in _iterate_detections(result):
        center = (x1 + x2) / 2 / result.width, (y1 + y2) / 2 / result.height
        size = (x2 - x1) / result.width, (y2 - y1) / result.height
        coordinates = " ".join(f"{value:.8f}" for value in center + size)
        lines.append(f"{classes.index(label)} {coordinates}\n")
    return "".join(lines)


def _format_coco(results: Sequence[ImageResult], classes: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return a results list for evaluation, and a complete dataset for import into a labeling tool."""
    category_ids = {name: category_id for category_id, name in enumerate(classes, 1)}
    images = []
    annotations = []
    detections = []
    for image_id, (result, name) in enumerate(zip(results, names, strict=True), 1):
        images.append({"id": image_id, "file_name": name, "width": result.width, "height": result.height})
        for box, label, score in _iterate_detections(result):
            x1, y1, x2, y2 = map(float, box)
            bbox = [x1, y1, x2 - x1, y2 - y1]
            ids = {"image_id": image_id, "category_id": category_ids[label]}
            row = {**ids, "bbox": bbox, "score": float(score)}
            detections.append({**row, "file_name": name, "category_name": label})
            mask = {"area": bbox[2] * bbox[3], "iscrowd": 0, "segmentation": []}
            annotations.append({"id": len(detections), **row, **mask})
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    info = {"description": "Detections by rcnn"}
    instances = {"info": info, "images": images, "annotations": annotations, "categories": categories}
    return [json.dumps(detections), json.dumps(instances)]
