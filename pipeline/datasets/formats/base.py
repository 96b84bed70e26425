"""The reader interface, `LabelSource -> ParsedLabels`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rcnn.datasets.files import OUT_OF_MEMORY, LabelError, NotLabelsError, is_directory
from rcnn.datasets.paths import get_parent, get_stem, get_suffix
from rcnn.datasets.split_names import EVALUATION_SPLITS, find_split_name
from rcnn.datasets.types import LabeledObject, Problem

UNREAD_FILE = "File not read as labels"
DUPLICATE_CLASS = "Classes with the same name, merged"


class LabelSource(NamedTuple):
    """The input of a reader. All paths are absolute."""

    # The directory or label file that the user passed, and that directory or the file's parent.
    target: str
    directory: str
    # The possible label files of all formats.
    files: list[str]
    images: list[str]
    # Removes exported predictions from label files that a reader locates in addition to `files`.
    filter_files: Callable[[list[str]], list[str]]

    def select_files(self, suffixes: tuple[str, ...]) -> list[str]:
        """Return the `files` with one of the lowercase `suffixes`."""
        return [file for file in self.files if get_suffix(file) in suffixes]


@dataclass(slots=True)
class ImageRecord:
    """The labels of one image, before they are validated against the image file."""

    label_file: str
    # The names or paths by which the labels refer to the image, in descending reliability.
    image_names: tuple[str, ...]
    objects: list[LabeledObject] = field(default_factory=list)
    # `(width, height)` according to the label file.
    recorded_size: tuple[float, float] | None = None
    # Whether the boxes are fractions of the image size instead of pixels.
    is_normalized: bool = False
    splits: tuple[str, ...] = ()
    image_id: int | str | None = None
    # The reason why `label_file` is unreadable, or "".
    error: str = ""
    # The existing image file that the labels name by its path. It takes precedence over a match by name.
    exact_image: str | None = None
    # The path of the image file, which `matching.match_images` assigns.
    image: str | None = None


@dataclass
class ParsedLabels:
    """The output of a reader. It is empty if the source has no files of that format."""

    records: list[ImageRecord] = field(default_factory=list)
    has_file_per_image: bool = False
    # The declared classes. If None, they are the distinct labels of the objects.
    classes: list[str] | None = None
    category_ids: dict[str, int] = field(default_factory=dict)
    # The splits per image that a data.yaml lists. A listed image without a record is background.
    listed_images: dict[str, tuple[str, ...]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # The file that selects this format when passed as `--data`. If None, any of its label files does.
    selector: str | None = None

    def get_matched_images(self) -> set[str]:
        """Return the paths of the images that are assigned to a record."""
        return {record.image for record in self.records if record.image}


class LabelFormat(NamedTuple):
    """A reader, and the lowercase suffixes of the files that it needs in `LabelSource.files`."""

    read: Callable[[LabelSource], ParsedLabels]
    suffixes: tuple[str, ...]


def read_multi_image_files(
    files: list[str], read_file: Callable[[str], ParsedLabels], *, target: str
) -> ParsedLabels:
    """Read and concatenate files that each label many images.

    A record without a split gets the one in its file's name, or else in a directory name below `target`.
    An unreadable file raises `LabelError` if it is `target` or belongs to a split; others are reported.
    """
    labels = ParsedLabels()
    prefix_length = len(target if is_directory(target) else get_parent(get_parent(target)))
    category_ids = []
    problems = []
    for file in files:
        split = find_split_name([get_stem(file), *reversed(get_parent(file)[prefix_length:].split("/"))])
        try:
            part = read_file(file)
            if not part.records:
                raise NotLabelsError(file, "it lists no images")
        except MemoryError:
            raise LabelError(file, OUT_OF_MEMORY) from None
        except LabelError as error:
            # Skipping a split's file would silently change the training or evaluation images.
            if file == target or split and not isinstance(error, NotLabelsError):
                raise
            labels.problems.append(Problem(UNREAD_FILE, file, error.reason))
            continue
        if split:
            for record in part.records:
                record.splits = record.splits or (split,)
        labels.records += part.records
        problems += part.problems
        if part.classes is not None:
            labels.classes = list(dict.fromkeys([*(labels.classes or ()), *part.classes]))
        category_ids.append(((*EVALUATION_SPLITS, split).index(split), part.category_ids))
    labels.problems += problems
    # If the files number the classes differently, COCO results refer to the ids of the evaluation split.
    for _, ids in sorted(category_ids, key=lambda pair: pair[0]):
        used_ids = set(labels.category_ids.values())
        new_ids = {name: value for name, value in ids.items() if value not in used_ids}
        labels.category_ids = new_ids | labels.category_ids
    return labels
