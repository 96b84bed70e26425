"""Random label files for large generated datasets. This module imports only the standard library."""

import json
import random
from pathlib import Path

WIDTH = 640
HEIGHT = 480
IMAGE_SIZE = WIDTH, HEIGHT
COCO_CLASS_COUNT = 80
COCO_LABELS_PATH = Path("annotations", "instances_train2017.json")
VOC_CLASS_COUNT = 20


def format_image_name(index: int) -> str:
    """Return the file name that the labels of image `index` refer to."""
    return f"{index:012}.jpg"


def write_coco_labels(root: Path, image_count: int) -> None:
    """Write `COCO_LABELS_PATH` with 1 to 13 objects per image, each with a polygon of 24 points."""
    generator = random.Random(0)
    images = []
    annotations = []
    for index in range(image_count):
        images.append({"id": index, "file_name": format_image_name(index), "width": WIDTH, "height": HEIGHT})
        polygon = [round(generator.uniform(0, HEIGHT), 2) for _ in range(48)]
        for _ in range(generator.randint(1, 13)):
            x, y, width, height = (round(generator.uniform(1, side / 2), 2) for side in IMAGE_SIZE * 2)
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": index,
                    "category_id": generator.randint(1, COCO_CLASS_COUNT),
                    "bbox": [x, y, width, height],
                    "area": round(width * height, 4),
                    "iscrowd": 0,
                    "segmentation": [polygon],
                }
            )
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, COCO_CLASS_COUNT + 1)]
    path = root / COCO_LABELS_PATH
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def write_voc_labels(root: Path, image_count: int) -> None:
    """Write one XML file per image to `Annotations`, with 1 to 5 objects."""
    generator = random.Random(0)
    directory = root / "Annotations"
    directory.mkdir(exist_ok=True)
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    for index in range(image_count):
        object_count = generator.randint(1, 5)
        corners = [(generator.randint(1, 300), generator.randint(1, 200)) for _ in range(object_count)]
        objects = "".join(
            f"<object><name>class {generator.randrange(VOC_CLASS_COUNT)}</name><difficult>0</difficult>"
            f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + 300}</xmax><ymax>{y + 200}</ymax></bndbox>"
            "</object>"
            for x, y in corners
        )
        name = format_image_name(index)
        text = f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"
        (directory / name).with_suffix(".xml").write_text(text)
