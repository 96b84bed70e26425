"""Running a model on one image, and drawing the panels from the scores on."""

from collections.abc import Sequence

import cv2
import numpy as np

from rcnn.datasets.images.decoding import DecodedImage
from rcnn.engine.hardware import limit_native_threads
from rcnn.inference.detections import convert_to_named
from rcnn.inference.detector import Detector
from rcnn.inference.drawing import get_class_color
from rcnn.inference.model import ModelInput
from rcnn.reporting.explain.canvas import BLUE, GRAY, ORANGE, YELLOW, Canvas, Panel, arrange_panels, draw_text
from rcnn.reporting.explain.region_panels import MAX_PROPOSAL_COUNT, draw_region_panels
from rcnn.stages.common.component import name_image_in_errors
from rcnn.stages.common.components import NMS_METHODS
from rcnn.stages.common.settings import DetectSettings
from rcnn.stages.common.structures import Detections
from rcnn.stages.ops.box_coder import decode_boxes
from rcnn.stages.ops.boxes import clip_boxes_to_image
from rcnn.stages.ops.nms import nms
from rcnn.stages.postprocess import Predictions

_TOP_REGION_COUNT = 9
_MAX_REGRESSED_COUNT = 5
_MAX_CANDIDATE_COUNT = 400
_ROW_HEIGHT = 58
_BAR_LEFT = 66
_BAR_WIDTH = 330


@limit_native_threads()
def draw_explanation(detector: Detector, image: DecodedImage, threshold: float) -> np.ndarray:
    """Return a uint8 `(H, W, 3)` grid with one panel per stage. `threshold` is the minimum score."""
    model = detector.model
    inputs = ModelInput(image.width, image.height, image=image, jobs=detector.jobs)
    with name_image_in_errors(image.name):
        predictions = model.predict(inputs)
        detections = model.predictor.postprocess(
            predictions, image.width, image.height, score_threshold=threshold
        )
    detections = detections[detections.scores >= threshold]

    classifier = model.predictor.classifier
    # Both are indexed by region and class.
    boxes = clip_boxes_to_image(
        decode_boxes(predictions.boxes[:, None], predictions.deltas), image.width, image.height
    )
    scores = classifier.calibrate_scores(predictions.scores, np.arange(len(detector.classes)))
    scores[:, ~classifier.trained] = -1
    top_indices = nms(predictions.boxes, scores.max(axis=1), 0.3, limit=_TOP_REGION_COUNT)
    top = Detections(
        predictions.boxes[top_indices], scores[top_indices].argmax(axis=1), scores[top_indices].max(axis=1)
    )
    regressed_count = np.clip(np.count_nonzero(top.scores >= threshold), 1, _MAX_REGRESSED_COUNT)
    is_candidate = scores >= threshold
    candidates = Detections(boxes[is_candidate], np.nonzero(is_candidate)[1], scores[is_candidate])

    canvas = Canvas(image)
    panels = draw_region_panels(canvas, detector, inputs, top.boxes)
    if classifier.background_bound.size:
        panels.append(_draw_background(canvas, predictions))
    panels += [
        _draw_scores(canvas, top, detector.classes),
        _draw_regression(
            canvas, top.boxes[:regressed_count], boxes[top_indices, top.labels][:regressed_count]
        ),
        _draw_candidates(canvas, candidates, threshold),
        Panel(
            "After NMS",
            _format_nms_caption(len(detections), detector.settings.detect),
            canvas.draw_detections(convert_to_named(detections, detector.classes)),
        ),
    ]
    return arrange_panels(panels, canvas.panel_height)


def _format_nms_caption(detection_count: int, settings: DetectSettings) -> str:
    method = NMS_METHODS.get(settings.nms_method)
    descriptions = {
        "greedy": ", the best of each cluster",
        "soft": " after Soft-NMS lowers overlapping scores",
    }
    description = descriptions.get(method, f" by {method.display_name}")
    voting_note = "; with box voting" if settings.vote < 1 else ""
    return f"{detection_count:,} left{description}{voting_note}."


def _draw_background(canvas: Canvas, predictions: Predictions) -> Panel:
    discarded = predictions.background_boxes
    total_count = len(discarded) + len(predictions.boxes)
    pixels = canvas.draw_boxes(canvas.create_dimmed(), discarded[:MAX_PROPOSAL_COUNT], ORANGE)
    return Panel(
        "Background SVM",
        f"{len(discarded):,} of {total_count:,} regions are discarded before regression.",
        pixels,
    )


def _draw_scores(canvas: Canvas, top: Detections, classes: Sequence[str]) -> Panel:
    pixels = canvas.create_blank()
    side = _ROW_HEIGHT - 6
    for row in range(min(len(top), canvas.panel_height // _ROW_HEIGHT)):
        y = row * _ROW_HEIGHT
        x1, y1, x2, y2 = (top.boxes[row] * canvas.scale).astype(int)
        crop = canvas.pixels[min(y1, canvas.size[1] - 1) : y2 + 1, min(x1, canvas.size[0] - 1) : x2 + 1]
        pixels[y : y + side, :side] = cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA)
        bar_right = _BAR_LEFT + max(1, round(_BAR_WIDTH * top.scores[row]))
        pixels[y + 26 : y + 46, _BAR_LEFT:bar_right] = get_class_color(top.labels[row])
        draw_text(pixels, classes[top.labels[row]], (_BAR_LEFT, y + 18))
        draw_text(pixels, f"{top.scores[row]:.2f}", (bar_right + 8, y + 42), GRAY)
    return Panel("Top scores", "The best regions with little overlap, each with its best class.", pixels)


def _draw_regression(canvas: Canvas, proposals: np.ndarray, regressed_boxes: np.ndarray) -> Panel:
    pixels = canvas.draw_boxes(canvas.create_dimmed(), proposals, YELLOW, thickness=2)
    canvas.draw_boxes(pixels, regressed_boxes, BLUE, thickness=2)
    return Panel("Box regression", "The best proposals (yellow), and their regressed boxes (blue).", pixels)


def _draw_candidates(canvas: Canvas, candidates: Detections, threshold: float) -> Panel:
    pixels = canvas.create_dimmed()
    for index in np.argsort(candidates.scores)[-_MAX_CANDIDATE_COUNT:]:
        canvas.draw_boxes(pixels, candidates.boxes[index], get_class_color(candidates.labels[index]))
    return Panel(
        "Before NMS", f"{len(candidates):,} boxes score {threshold:g} or more, colored by class.", pixels
    )
