"""R-CNN, stage by stage. The public names are imported on first use, so that the CLI starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rcnn.api import Experiment
    from rcnn.config.plugins import (
        load_plugin,
        register_backbone,
        register_classifier,
        register_dataset_format,
        register_nms,
        register_proposals,
        register_regressor,
    )
    from rcnn.datasets.loader import load_dataset
    from rcnn.inference.detections import Detections
    from rcnn.inference.detector import Detector, selective_search
    from rcnn.inference.metrics import Metrics
    from rcnn.stages.common.errors import RcnnError

__all__ = [
    "Detections",
    "Detector",
    "Experiment",
    "Metrics",
    "RcnnError",
    "load_dataset",
    "load_plugin",
    "register_backbone",
    "register_classifier",
    "register_dataset_format",
    "register_nms",
    "register_proposals",
    "register_regressor",
    "selective_search",
]
_MODULE_NAMES = {
    "Detections": "rcnn.inference.detections",
    "Detector": "rcnn.inference.detector",
    "Experiment": "rcnn.api",
    "Metrics": "rcnn.inference.metrics",
    "RcnnError": "rcnn.stages.common.errors",
    "load_dataset": "rcnn.datasets.loader",
    "load_plugin": "rcnn.config.plugins",
    "register_backbone": "rcnn.config.plugins",
    "register_classifier": "rcnn.config.plugins",
    "register_dataset_format": "rcnn.config.plugins",
    "register_nms": "rcnn.config.plugins",
    "register_proposals": "rcnn.config.plugins",
    "register_regressor": "rcnn.config.plugins",
    "selective_search": "rcnn.inference.detector",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'rcnn' has no attribute {name!r}")
    from rcnn.engine.progress import silence_widget_warning

    silence_widget_warning()
    return getattr(importlib.import_module(_MODULE_NAMES[name]), name)


def __dir__() -> list[str]:
    return __all__
