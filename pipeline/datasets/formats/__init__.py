"""The built-in label formats. `plugin` reads those of `rcnn.register_dataset_format`.

To add one, write a module with a reader (see `base`), and add it to `FORMATS` and to `DATASET_FORMATS`.
"""

from rcnn.datasets.formats import coco, csv, voc, yolo
from rcnn.datasets.formats.base import LabelFormat

# If several formats describe the same boxes, the first one becomes `Dataset.format`.
FORMATS = {
    "voc": LabelFormat(voc.read_voc, voc.SUFFIXES),
    "coco": LabelFormat(coco.read_coco, coco.SUFFIXES),
    "yolo": LabelFormat(yolo.read_yolo, yolo.SUFFIXES),
    "csv": LabelFormat(csv.read_csv, csv.SUFFIXES),
}
