"""A generated dataset of three shapes, in PASCAL VOC layout, for the demo and the tests."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from rcnn.files import write_atomic
from rcnn.stages.ops.boxes import box_intersection

WIDTH = 224
HEIGHT = 160
MAX_OBJECT_COUNT = 3
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
# The vertices of each shape within the unit square.
SHAPES = {
    "disc": (1 + np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])) / 2,
    "square": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
    "triangle": np.array([(0.5, 0), (1, 1), (0, 1)]),
}

# Each object's label and `[x1, y1, x2, y2]`.
type Objects = list[tuple[str, list[int]]]


def write_scenes(directory: Path, image_counts: Mapping[str, int]) -> None:
    """Write `image_counts[split]` seeded images per split, with their labels. Existing files are kept."""
    for split_index, (split, image_count) in enumerate(image_counts.items()):
        names = [f"{split}{index:03}" for index in range(image_count)]
        for index, name in enumerate(names):
            pixels, objects = generate_scene(np.random.default_rng([split_index, index]))
            write_if_missing(
                directory / "JPEGImages" / f"{name}.jpg", cv2.imencode(".jpg", pixels)[1].tobytes()
            )
            write_if_missing(
                directory / "Annotations" / f"{name}.xml", _format_voc_xml(name, objects).encode()
            )
        write_if_missing(directory / "ImageSets" / "Main" / f"{split}.txt", "\n".join([*names, ""]).encode())


def generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, Objects]:
    """Return a uint8 `(HEIGHT, WIDTH, 3)` image of bright shapes on a dark background, and its objects."""
    background = rng.integers(20, 100, (4, 5, 3), np.uint8)
    pixels = cv2.resize(background, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    objects: Objects = []
    for _ in range(rng.integers(2, 6)):
        side = int(rng.integers(36, 76))
        x, y = rng.integers(2, [WIDTH - side - 2, HEIGHT - side - 2]).tolist()
        box = [x, y, x + side, y + side]
        existing_boxes = np.array([box for _, box in objects]).reshape(-1, 4)
        overlaps = box_intersection(np.array([box]) + [-4, -4, 4, 4], existing_boxes).any()
        if len(objects) < MAX_OBJECT_COUNT and not overlaps:
            label = str(rng.choice(list(SHAPES)))
            vertices = np.rint(SHAPES[label] * (side - 1) + [x, y]).astype(np.int32)
            color = rng.permutation(rng.integers([255, 80, 80], [256, 256, 200]))
            cv2.fillPoly(pixels, [vertices], color.tolist())
            objects.append((label, box))
    return np.clip(pixels + rng.normal(0, 4, pixels.shape), 0, 255).astype(np.uint8), objects


def write_if_missing(path: Path, content: bytes) -> None:
    """Write `content` unless `path` exists."""
    if not path.exists():
        write_atomic(path, content)


def _format_voc_xml(name: str, objects: Objects) -> str:
    elements = "".join(
        f"  <object><name>{label}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for label, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n  <filename>{name}.jpg</filename>\n  {size}\n{elements}</annotation>\n"
