"""Drawing detections as captioned boxes."""

import colorsys
from typing import TYPE_CHECKING

import cv2
import numpy as np

from rcnn.datasets.images.decoding import DecodedImage, get_box_scale
from rcnn.datasets.summary import escape_unprintable

if TYPE_CHECKING:
    from rcnn.inference.detections import Detections

FONT = cv2.FONT_HERSHEY_SIMPLEX
# Increments of the golden ratio keep the hues of any number of classes apart.
_HUE_INCREMENT = 0.618


def draw_detections(image: DecodedImage, detections: "Detections") -> np.ndarray:
    """Return a copy of `image.pixels` with captioned boxes, the best on top."""
    pixels = image.pixels.copy()
    height, width = pixels.shape[:2]
    scale = max(1.0, (width * height) ** 0.5 / 500)
    thickness = round(scale)
    padding = round(3 * scale)
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    labels = list(map(str, detections.labels))
    boxes = np.rint(detections.boxes / get_box_scale(image.width, image.height)).astype(int).tolist()
    rows = list(zip(boxes, labels, detections.scores.tolist(), strict=True))[::-1]
    classes = [*detections.classes, *sorted(set(labels).difference(detections.classes))]
    colors = {name: get_class_color(index) for index, name in enumerate(classes)}
    for (x1, y1, x2, y2), label, _ in rows:
        cv2.rectangle(
            pixels, (x1, y1), (min(x2, width - 1), min(y2, height - 1)), colors[label], 2 * thickness
        )
    for (x1, y1, _, _), label, score in rows:
        caption = f"{escape_unprintable(label)} {score:.2f}"
        (text_width, text_height), _ = cv2.getTextSize(caption, FONT, 0.5 * scale, thickness)
        left = max(0, min(x1 - thickness, width - text_width - 2 * padding))
        top = max(0, y1 - text_height - 2 * padding)
        bottom_right = left + text_width + 2 * padding, top + text_height + 2 * padding
        cv2.rectangle(pixels, (left, top), bottom_right, colors[label], cv2.FILLED)
        origin = left + padding, top + text_height + padding - thickness
        cv2.putText(pixels, caption, origin, FONT, 0.5 * scale, (0, 0, 0), thickness, cv2.LINE_AA)
    return pixels


def get_class_color(label: int) -> list[int]:
    """Return the RGB color of a class index."""
    hue = (0.15 + label * _HUE_INCREMENT) % 1
    return [round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.65, 1)]
