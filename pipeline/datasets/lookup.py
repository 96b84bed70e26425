"""Finding a dataset's sample from the way a user names its image."""

import difflib
import os
from pathlib import Path

from rcnn.datasets.types import Dataset, Sample
from rcnn.stages.common.errors import RcnnError

type ImageReference = str | os.PathLike[str] | Sample


def find_sample(dataset: Dataset, image: ImageReference) -> Sample:
    """Return the sample whose `name` is `image`, or else the one whose file has the path `image`."""
    if isinstance(image, Sample):
        image = image.path
    if not isinstance(image, str | os.PathLike):
        raise RcnnError(f"image must be the path or name of a dataset's image, got {type(image).__name__}.")
    path = Path(image).expanduser()
    name = path.as_posix()
    for sample in dataset.samples:
        if sample.name == name:
            return sample
    if path.is_file():
        # Another path to the same file usually ends in the same name, so those are checked first.
        for sample in sorted(dataset.samples, key=lambda sample: sample.path.name != path.name):
            if path.samefile(sample.path):
                return sample
    [closest] = difflib.get_close_matches(name, [sample.name for sample in dataset.samples], n=1, cutoff=0)
    raise RcnnError(
        f"{image} is not a labeled image of the dataset {dataset.root}. Give the path of one, or its name, "
        f"such as {closest!r}. For other images, use a Detector or selective_search."
    )
