"""The format-independent dataset types. They hold plain Python values, so `rcnn status` needs no numpy."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Box = tuple[float, float, float, float]


class LabeledObject(NamedTuple):
    """A ground-truth object. `box` is `(x1, y1, x2, y2)` in 0-based pixels of the upright image."""

    label: str
    box: Box
    difficult: bool = False
    crowd: bool = False
    # The mask area in square pixels, if known. COCO's small, medium and large ranges apply to it.
    area: float | None = None


class Sample(NamedTuple):
    """A labeled image. `name` is relative to `Dataset.root`; the size is that of the upright image."""

    name: str
    path: Path
    width: int
    height: int
    splits: tuple[str, ...]
    objects: tuple[LabeledObject, ...]
    image_id: int | str


class Problem(NamedTuple):
    """A warning about a skipped or repaired input. Problems with the same `kind` are summarized together."""

    kind: str
    file: str
    detail: str = ""


@dataclass(frozen=True)
class Dataset:
    """Samples sorted by name. `category_ids` maps each of `classes` to its id in COCO results."""

    root: Path
    format: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    problems: tuple[Problem, ...] = ()
    category_ids: Mapping[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        splits = dict(Counter(split for sample in self.samples for split in sample.splits))
        return (
            f"<Dataset {str(self.root)!r}: format={self.format}, samples={len(self.samples)}, "
            f"classes={len(self.classes)}, splits={splits}, problems={len(self.problems)}>"
        )
