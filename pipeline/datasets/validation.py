"""Checks of loaded samples that need the pixels, the splits or the settings. Each returns its problems."""

import os
from collections.abc import Callable, Sequence

from rcnn.datasets.images.header import get_error_reason, open_image
from rcnn.datasets.types import Problem, Sample
from rcnn.files import digest_file
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import ProposalSettings

GetDigest = Callable[[Sample], str]


def digest_image(sample: Sample) -> str:
    """Return the content digest of the sample's image file."""
    return digest_file(sample.path)


def find_small_objects(samples: Sequence[Sample], settings: ProposalSettings) -> list[Problem]:
    """Report the objects whose IoU with even the smallest proposal is below 0.5, except ignored objects."""
    kind = "Object too small for any proposal (lower proposals.min_side, or raise proposals.size)"
    problems = []
    for sample in samples:
        min_side = settings.min_side * max(max(sample.width, sample.height) / settings.size, 1)
        # A proposal may span an image that is narrower than `min_side`.
        min_width, min_height = min(min_side, sample.width), min(min_side, sample.height)
        for item in sample.objects:
            width, height = item.box[2] - item.box[0], item.box[3] - item.box[1]
            proposal_area = max(width, min_width) * max(height, min_height)
            if width * height < 0.5 * proposal_area and not item.difficult and not item.crowd:
                problems.append(Problem(kind, sample.name, f"{item.label}, {width:.0f}x{height:.0f} px"))
    return problems


def find_undecodable_images(samples: Sequence[Sample]) -> list[Problem]:
    """Decode every image, and report those whose pixel data is truncated, corrupt or out of range."""
    problems = []
    for sample in samples:
        try:
            with open_image(sample.path) as image:
                image.draft("L", (1, 1))  # A JPEG is still read to its end, but decoded at 1/8 scale.
                image.load()
                if image.mode in ("I", "F"):
                    # Only 32-bit values can be out of range. The import is lazy because it loads numpy.
                    from rcnn.datasets.images.decoding import read_image

                    read_image(sample.path)
        except RcnnError as error:
            problems.append(Problem("Corrupt image", sample.name, get_error_reason(error, sample.path)))
    return problems


def find_identical_images(
    train: Sequence[Sample], test: Sequence[Sample], *, get_digest: GetDigest
) -> list[Problem]:
    """Report the `test` images that are byte-identical to a `train` image, whose name is the `detail`.

    `get_digest` is called only for files whose size occurs in both splits.
    """
    sizes = {sample.path: os.stat(sample.path).st_size for sample in (*train, *test)}
    shared_sizes = {sizes[sample.path] for sample in train} & {sizes[sample.path] for sample in test}
    train_names = {get_digest(sample): sample.name for sample in train if sizes[sample.path] in shared_sizes}
    return [
        Problem("Evaluation image that is identical to a training image", sample.name, train_name)
        for sample in test
        if sizes[sample.path] in shared_sizes and (train_name := train_names.get(get_digest(sample)))
    ]
