"""Average precision of PASCAL VOC and COCO, proposal recall, and error analysis."""

# pycocotools' default `maxDets`, which applies per class and image.
COCO_MAX_DETECTIONS = 100
