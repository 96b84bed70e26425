"""Detecting in image files, and writing the drawings and labels."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rcnn.datasets.export import ImageResult, validate_label_destination, write_labels
from rcnn.datasets.images.decoding import DecodedImage, read_image
from rcnn.datasets.images.header import IMAGE_SUFFIXES
from rcnn.datasets.images.signature import is_drawn_image
from rcnn.engine.progress import format_count
from rcnn.inference.bundled import is_bundled
from rcnn.inference.detections import Detections
from rcnn.inference.detector import Detector, validate_score_threshold
from rcnn.inference.drawing import draw_detections
from rcnn.reporting.drawing import get_output_paths, save_image
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.threads import map_overlapped

logger = logging.getLogger(__name__)


class FileResult(NamedTuple):
    """One image's JSON `record`, and its `best` detection even if that is below the threshold."""

    record: dict[str, Any]
    best: dict[str, Any] | None


def load_detector(model: str, *, settings: Mapping[str, Any], device: str, jobs: int | None) -> Detector:
    """Load a model file or `voc`, and log which model that is."""
    detector = Detector.load(model, device, jobs, settings)
    details = [
        format_count(len(detector.classes), "class"),
        f"preset {detector.preset}",
        detector.settings.backbone.name,
    ]
    if is_bundled(model):
        details.insert(0, "bundled, trained on PASCAL VOC")
    logger.info(f"Model {model} ({'; '.join(details)})")
    return detector


def detect_in_files(
    input_paths: Sequence[Path],
    model: str,
    *,
    threshold: float,
    output_path: Path | None,
    label_destination: tuple[Any, Path] | None,
    **detector_options: Any,
) -> Iterator[FileResult]:
    """Yield the result of each image in `input_paths`, and write the requested outputs.

    `output_path` is the file or directory for drawings. `label_destination` is a format and a directory.
    An image that fails is logged and skipped, and an RcnnError follows at the end.
    """
    validate_score_threshold(threshold)
    image_paths = _list_images(input_paths)
    drawing_paths = get_output_paths(image_paths, output_path, input_paths) if output_path else []
    detector = load_detector(model, **detector_options)
    if label_destination:
        validate_label_destination(*label_destination, image_paths, detector.classes, input_paths)

    def detect(image: DecodedImage | RcnnError) -> tuple[DecodedImage, Detections]:
        if isinstance(image, RcnnError):
            raise image
        return image, detector.detect_with_tail(image, threshold=threshold)

    results = []
    failure_count = 0
    for index, future in enumerate(map_overlapped(detect, map(_read_image_or_error, image_paths))):
        path = image_paths[index]
        try:
            image, candidates = future.result()
            detections = candidates[candidates.scores >= threshold]
            record = {
                "image": str(path),
                "model": model,
                "width": image.width,
                "height": image.height,
                "detections": _convert_to_records(detections),
            }
            yield FileResult(record, next(iter(_convert_to_records(candidates[:1])), None))
            columns = detections.boxes.tolist(), detections.labels.tolist(), detections.scores.tolist()
            results.append(ImageResult(path, image.width, image.height, *columns))
            if drawing_paths:
                save_image(drawing_paths[index], draw_detections(image, detections))
        except RcnnError as error:
            logger.error(str(error))
            failure_count += 1
    if label_destination and results:
        written_paths = write_labels(*label_destination, detector.classes, results, input_paths)
        logger.info(f"Label files written to {label_destination[1]}: {len(written_paths)}")
    if failure_count:
        raise RcnnError(f"{failure_count} of {format_count(len(image_paths), 'image')} failed.")


def explain_file(
    image_path: Path, model: str, *, threshold: float, output_path: Path, **detector_options: Any
) -> Path:
    """Draw each stage's result for one image, and return the path of the drawing."""
    from rcnn.reporting.explain.explanation import draw_explanation

    validate_score_threshold(threshold)
    [drawing_path] = get_output_paths([image_path], output_path)
    image = read_image(image_path)
    save_image(drawing_path, draw_explanation(load_detector(model, **detector_options), image, threshold))
    return drawing_path


def _read_image_or_error(path: Path) -> DecodedImage | RcnnError:
    """Return the error of an unreadable image, so that it is reported in order and stops no other."""
    try:
        return read_image(path)
    except RcnnError as error:
        return error


def _convert_to_records(detections: Detections) -> list[dict[str, Any]]:
    return [
        {"label": label, "score": score, "box": [round(value, 2) for value in box.tolist()]}
        for box, label, score in detections
    ]


def _list_images(input_paths: Sequence[Path]) -> list[Path]:
    """Expand directories, and drop repeated paths."""
    images: dict[str, Path] = {}
    for input_path in input_paths:
        paths = list(_walk_images(input_path)) if input_path.is_dir() else [input_path]
        if not paths:
            raise RcnnError(f"{input_path} holds no JPEG, PNG, WebP, TIFF or BMP images.")
        for path in paths:
            images.setdefault(os.path.abspath(path), path)
    return list(images.values())


def _walk_images(directory: Path) -> Iterator[Path]:
    """Yield the images below `directory`, except hidden ones and those that rcnn drew."""
    for path in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if path.suffix.lower() in IMAGE_SUFFIXES and not (is_hidden or path.is_dir() or is_drawn_image(path)):
            yield path
