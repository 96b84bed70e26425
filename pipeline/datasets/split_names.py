"""How file and directory names determine splits."""

import hashlib
import re
from collections.abc import Iterable

# Both are in descending order of preference.
TRAINING_SPLITS = ("train", "trainval")
EVALUATION_SPLITS = ("val", "valid", "test")

_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(train[ _-]?val|(?:mini)?(?:train|val|test)|training|valid|validation|testing)"
    r"(?=(?:set|data|dataset|images?|imgs?|labels?|annotations?)?(?![a-z]))"
)
_CANONICAL_NAMES = {"training": "train", "validation": "val", "testing": "test"}


def parse_split_name(name: str) -> str | None:
    """Return the split in a name such as `instances_val2017` or `Training`; None unless there is just one."""
    words = {re.sub("[ _-]", "", word) for word in _SPLIT_PATTERN.findall(name.lower())}
    splits = {_CANONICAL_NAMES.get(word, word) for word in words}
    return splits.pop() if len(splits) == 1 else None


def find_split_name(names: Iterable[str]) -> str | None:
    """Return the split in the first of `names` that has one."""
    return next(filter(None, map(parse_split_name, names)), None)


def mask_split_name(name: str) -> str:
    """Return `name` in lowercase, with `*` in place of every split name."""
    return _SPLIT_PATTERN.sub("*", name.lower())


def strip_augmentation_suffix(name: str) -> str:
    """Return `NAME` for `NAME.rf.HASH.jpg`, which is how Roboflow names the augmented copies of an image."""
    return name.partition(".rf.")[0]


def hash_name(name: str, *, salt: int | str) -> float:
    """Return a pseudorandom number in [0, 1) that depends only on `name` and `salt`."""
    digest = hashlib.sha256(f"{salt}:{name}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / 2**48
