"""The papers' results on VOC 2007 `test`, and a table of a run's results beside them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rcnn.reporting.tables import format_markdown_table, format_metrics_summary, format_percent

# Of `trainval` and `test`.
OFFICIAL_IMAGE_COUNTS = 5011, 4952

# Girshick et al. (2014), table 2, fine-tuned fc7: with regression, and without.
_RCNN_AP_BY_CLASS = {
    "aeroplane": (68.1, 64.2),
    "bicycle": (72.8, 69.7),
    "bird": (56.8, 50.0),
    "boat": (43.0, 41.9),
    "bottle": (36.8, 32.0),
    "bus": (66.3, 62.6),
    "car": (74.2, 71.0),
    "cat": (67.6, 60.7),
    "chair": (34.4, 32.7),
    "cow": (63.5, 58.5),
    "diningtable": (54.5, 46.5),
    "dog": (61.2, 56.1),
    "horse": (69.1, 60.6),
    "motorbike": (68.6, 66.8),
    "person": (58.7, 54.2),
    "pottedplant": (33.4, 31.5),
    "sheep": (62.9, 52.8),
    "sofa": (51.1, 48.9),
    "train": (62.5, 57.9),
    "tvmonitor": (64.8, 64.7),
}


class PublishedResult(NamedTuple):
    """Values are in percent. `classes` has each class's AP with and without regression."""

    source: str
    map: float
    map_without_regression: float | None = None
    classes: Mapping[str, tuple[float, float]] = {}


# By the name of the bundled settings file that describes the experiment.
PUBLISHED_RESULTS = {
    "paper": PublishedResult("R-CNN on AlexNet (Girshick et al., 2014)", 58.5, 54.2, _RCNN_AP_BY_CLASS),
    "fast-alexnet": PublishedResult("Fast R-CNN on AlexNet (Girshick, 2015)", 57.1),
    "fast-vgg16": PublishedResult("Fast R-CNN on VGG16 (Girshick, 2015)", 66.9),
    "faster-alexnet": PublishedResult("Faster R-CNN on ZF, a variant of AlexNet (Ren et al., 2015)", 59.9),
    "faster-vgg16": PublishedResult("Faster R-CNN on VGG16 (Ren et al., 2015)", 69.9),
}


def format_published_comparison(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield a table of the metrics in `result` beside its `published` ones, and then its `differences`."""
    published = PublishedResult(**result["published"])

    def format_row(name: str, measured: list[float | None], expected: tuple[float | None, ...]) -> list[str]:
        cells = [name]
        for measured_value, expected_value in zip(measured, expected, strict=True):
            cells += [
                format_percent(measured_value),
                "-" if expected_value is None else f"{expected_value:.1f}",
            ]
        return cells

    variants = result, result["without_regression"]
    rows = [["class", "AP", "published", "without regression", "published"]]
    for name in result["classes"]:
        measured = [metrics["classes"][name]["ap_voc07"] for metrics in variants]
        rows.append(format_row(name, measured, published.classes.get(name, (None, None))))
    measured = [metrics["map_voc07"] for metrics in variants]
    rows.append(format_row("(mAP)", measured, (published.map, published.map_without_regression)))
    yield from format_markdown_table(rows)
    yield ""
    yield from format_metrics_summary(result, format_value=format_percent)
    yield f"Published: {published.source}, from VOC 2007 trainval to test."
    if result["differences"]:
        yield f"This run is not that experiment: {'; '.join(result['differences'])}."
