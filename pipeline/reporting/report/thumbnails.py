"""Small crops around boxes, embedded in the page as data URIs."""

import base64
import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from rcnn.datasets.images.decoding import get_box_scale, read_image
from rcnn.datasets.types import Sample
from rcnn.stages.common.errors import RcnnError

THUMBNAIL_SIZE = 200
DETECTION_COLOR = (255, 120, 0)
OBJECT_COLOR = (0, 200, 255)
# The crop's side is this factor of the boxes' longer side, and at least the minimum in pixels.
_CROP_FACTOR = 1.35
_MIN_CROP_SIZE = 48


class Thumbnail(NamedTuple):
    """A detection's box, an object's box, or both, in pixels of the sample's image."""

    sample: Sample
    caption: str
    detection_box: np.ndarray | None = None
    object_box: np.ndarray | None = None


def encode_thumbnail(thumbnail: Thumbnail) -> str:
    """Return a JPEG data URI, or an empty string if the image has become unreadable."""
    try:
        image = read_image(thumbnail.sample.path)
    except RcnnError:
        return ""
    optional_boxes = {OBJECT_COLOR: thumbnail.object_box, DETECTION_COLOR: thumbnail.detection_box}
    box_scale = get_box_scale(image.width, image.height)
    corners = {
        color: (box / box_scale).reshape(2, 2) for color, box in optional_boxes.items() if box is not None
    }
    points = np.vstack(list(corners.values()))
    image_size = np.array(image.pixels.shape[1::-1])
    crop_size = np.minimum(max(_CROP_FACTOR * np.ptp(points, axis=0).max(), _MIN_CROP_SIZE), image_size)
    origin = np.clip((points.min(axis=0) + points.max(axis=0) - crop_size) / 2, 0, image_size - crop_size)
    scale = THUMBNAIL_SIZE / crop_size.max()
    output_size = np.maximum(1, scale * crop_size).round().astype(int)
    crop_box = (*origin, *np.minimum(origin + crop_size, image_size))
    pixels = np.array(Image.fromarray(image.pixels).resize(output_size.tolist(), box=crop_box))
    for color, box in corners.items():
        top_left, bottom_right = np.clip((box - origin) * scale, 0, output_size - 1).astype(int).tolist()
        cv2.rectangle(pixels, top_left, bottom_right, color, 2)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
