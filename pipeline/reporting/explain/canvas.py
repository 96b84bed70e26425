"""Drawing panels of one size, and arranging them in a grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rcnn.datasets.images.decoding import DecodedImage
from rcnn.datasets.summary import escape_unprintable
from rcnn.inference.detections import Detections
from rcnn.inference.drawing import FONT, draw_detections

PANEL_WIDTH = 460
WHITE = (255, 255, 255)
BLACK = (28, 36, 48)
GRAY = (93, 104, 120)
YELLOW = (255, 225, 40)
BLUE = (0, 200, 255)
ORANGE = (255, 120, 0)
_MIN_PANEL_HEIGHT = 300
_HEADING_HEIGHT = 58
_GAP = 20


class Panel(NamedTuple):
    title: str
    caption: str
    pixels: np.ndarray


class Canvas:
    """An image resized to a panel's size. Boxes are given in pixels of the original image."""

    def __init__(self, image: DecodedImage) -> None:
        self.scale = PANEL_WIDTH / max(image.width, image.height)
        self.size = max(1, round(image.width * self.scale)), max(1, round(image.height * self.scale))
        self.pixels = np.array(Image.fromarray(image.pixels).resize(self.size))
        self.panel_height = max(self.size[1], _MIN_PANEL_HEIGHT)

    def create_dimmed(self) -> np.ndarray:
        """Return a darker copy of the image, on which outlines stand out."""
        return (self.pixels * 0.6).astype(np.uint8)

    def create_blank(self) -> np.ndarray:
        """Return a white panel."""
        return np.full((self.panel_height, PANEL_WIDTH, 3), WHITE, np.uint8)

    def resize_to_image(self, array: np.ndarray) -> np.ndarray:
        """Resize an `(H, W, ...)` array to `size`, without interpolation."""
        return cv2.resize(array, self.size, interpolation=cv2.INTER_NEAREST_EXACT)

    def draw_boxes(
        self, pixels: np.ndarray, boxes: np.ndarray, color: Sequence[int], *, thickness: int = 1
    ) -> np.ndarray:
        """Outline `(..., 4)` boxes in `pixels`, and return that array."""
        corners = np.minimum(np.rint(boxes * self.scale).reshape(-1, 2, 2), np.subtract(self.size, 1))
        for top_left, bottom_right in corners.astype(int).tolist():
            cv2.rectangle(pixels, top_left, bottom_right, color, thickness)
        return pixels

    def draw_detections(self, detections: Detections) -> np.ndarray:
        """Return a copy of the image with captioned boxes."""
        scaled = replace(detections, boxes=detections.boxes * self.scale)
        return draw_detections(DecodedImage(self.pixels, *self.size), scaled)


def draw_text(pixels: np.ndarray, text: str, origin: tuple[int, int], color: Sequence[int] = BLACK) -> None:
    """Draw `text` from its bottom left corner `origin`."""
    cv2.putText(pixels, escape_unprintable(text), origin, FONT, 0.5, color, 1, cv2.LINE_AA)


def arrange_panels(panels: Sequence[Panel], panel_height: int) -> np.ndarray:
    """Return the numbered panels as one uint8 `(H, W, 3)` image."""
    column_count = next((count for count in (3, 4, 5) if len(panels) % count == 0), 4)
    row_count = math.ceil(len(panels) / column_count)
    column_width = PANEL_WIDTH + _GAP
    row_height = _HEADING_HEIGHT + panel_height + _GAP
    grid = Image.new("RGB", (column_count * column_width + _GAP, row_count * row_height + _GAP // 2), WHITE)
    draw = ImageDraw.Draw(grid)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        x = _GAP + column * column_width
        y = _GAP // 2 + row * row_height
        draw.text((x, y + 4), f"{index + 1}. {panel.title}", BLACK, ImageFont.load_default(21))
        draw.text((x, y + 33), panel.caption, GRAY, ImageFont.load_default(14))
        grid.paste(Image.fromarray(panel.pixels), (x, y + _HEADING_HEIGHT))
    return np.array(grid)
