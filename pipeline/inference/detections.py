"""`rcnn.Detections`: one image's detections with class names, as a `Detector` returns them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self, overload

import numpy as np
from PIL import Image

from rcnn.datasets.images.sources import ImageLike, load_image
from rcnn.engine.html_table import format_html_table
from rcnn.engine.progress import format_count
from rcnn.inference.drawing import draw_detections
from rcnn.stages.common import structures
from rcnn.stages.common.errors import RcnnError

_MAX_REPR_CLASS_COUNT = 5
_MAX_HTML_ROW_COUNT = 20


class Detection(NamedTuple):
    """One row of `Detections`. `box` is float32 `[x1, y1, x2, y2]`."""

    box: np.ndarray
    label: str
    score: float


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """float32 `(n, 4)` boxes, `(n,)` class names and float64 `(n,)` scores.

    An integer index and iteration give a `Detection`. A slice, a mask or a list of indices selects rows.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    _: KW_ONLY
    # All of the detector's class names. A name's index determines its color in `draw`.
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        boxes = np.asarray(self.boxes, np.float32)
        boxes = boxes if boxes.size else boxes.reshape(0, 4)
        labels = np.asarray(self.labels, None if np.size(self.labels) else str)
        scores = np.asarray(self.scores, np.float64)
        if scores.ndim != 1 or labels.shape != scores.shape or boxes.shape != (len(scores), 4):
            raise RcnnError(
                "boxes, labels and scores must have the shapes (n, 4), (n,) and (n,), "
                f"got {boxes.shape}, {labels.shape} and {scores.shape}."
            )
        vars(self).update(boxes=boxes, labels=labels, scores=scores)  # The class is frozen.

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray | Sequence[int]) -> Self: ...
    def __getitem__(self, index: Any) -> Detection | Self:
        scores = self.scores[index]
        if not scores.ndim:
            return Detection(self.boxes[index], self.labels.item(index), float(scores))
        return replace(self, boxes=self.boxes[index], labels=self.labels[index], scores=scores)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.boxes, self.labels.tolist(), self.scores.tolist())

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Detections) else NotImplemented

    def to_dict(self) -> dict[str, list[Any]]:
        """Return `boxes`, `labels` and `scores` as lists, for `json.dumps` or `Detections(**result)`."""
        return {"boxes": self.boxes.tolist(), "labels": self.labels.tolist(), "scores": self.scores.tolist()}

    def draw(self, image: ImageLike) -> Image.Image:
        """Return an upright RGB copy of `image` with captioned boxes, as `rcnn detect -o` draws it."""
        return Image.fromarray(draw_detections(load_image(image), self))

    def __repr__(self) -> str:
        counts = Counter(self.labels.tolist()).most_common()
        entries = [f"{label!r}: {count}" for label, count in counts[:_MAX_REPR_CLASS_COUNT]]
        if len(counts) > len(entries):
            entries.append("...")
        return f"<Detections n={len(self)} {{{', '.join(entries)}}}>"

    def _repr_html_(self) -> str:
        """Return the table that Jupyter displays."""
        rows = [["label", "score", "x1", "y1", "x2", "y2"]]
        for box, label, score in self[:_MAX_HTML_ROW_COUNT]:
            rows.append([str(label), f"{score:.3f}", *(f"{value:.0f}" for value in box)])
        caption = format_count(len(self), "detection")
        if len(self) > _MAX_HTML_ROW_COUNT:
            caption = f"The first {_MAX_HTML_ROW_COUNT} of {caption}"
        return format_html_table(rows, caption=caption)


def convert_to_named(detections: structures.Detections, classes: Sequence[str]) -> Detections:
    """Return the stages' `detections`, whose labels are indices into `classes`, with class names."""
    labels = np.array(classes)[detections.labels]
    return Detections(detections.boxes, labels, detections.scores, classes=tuple(classes))
