"""Selection of the training and evaluation images of a dataset."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rcnn.datasets.paths import get_name
from rcnn.datasets.split_names import EVALUATION_SPLITS, TRAINING_SPLITS, hash_name, strip_augmentation_suffix
from rcnn.datasets.types import Dataset, Problem, Sample
from rcnn.datasets.validation import GetDigest, digest_image, find_identical_images
from rcnn.stages.common.errors import RcnnError

HOLDOUT_SPLIT = "held-out"
_SPLIT_ALIASES = {"val": "valid", "valid": "val", "validation": "val"}

Samples = tuple[Sample, ...]


class Splits(NamedTuple):
    """The training and evaluation samples, in dataset order, and the names of their splits."""

    train: Samples
    test: Samples
    train_name: str
    test_name: str
    # Explains a split that the dataset does not define; otherwise empty.
    note: str = ""
    # One problem per evaluation image that was removed from `test` as a copy of a training image.
    excluded: tuple[Problem, ...] = ()


def resolve_splits(
    dataset: Dataset,
    *,
    train: str | None = None,
    test: str | None = None,
    holdout: float = 0.2,
    seed: int = 0,
    get_digest: GetDigest = digest_image,
    keep_copies: bool = False,
) -> Splits:
    """Return the training and evaluation samples. No evaluation image is a copy of a training image.

    `train` defaults to `train` or `trainval`, and `test` to `val`, `valid` or `test`. Without an evaluation
    split, about the fraction `holdout` is held out, by a hash of the file name and `seed`.
    `get_digest` returns the content digest of an image; it is called only for files of equal size.
    With `keep_copies`, the copies are only reported in `excluded`, and stay in `test`.
    """
    splits = group_by_split(dataset)
    train_name = _find_split(splits, train, "data.train", TRAINING_SPLITS)
    test_defaults = [name for name in EVALUATION_SPLITS if name != train_name]
    test_name = _find_split(splits, test, "data.test", test_defaults)
    test_names = {test_name, *EVALUATION_SPLITS}
    rest = tuple(sample for sample in dataset.samples if test_names.isdisjoint(sample.splits))

    if train_name and test_name:
        _validate_disjoint(splits, train_name, test_name)
        result = Splits(splits[train_name], splits[test_name], train_name, test_name)
    elif test_name and rest:
        note = f"The data has no training split, so the {len(rest)} images in no evaluation split are used."
        result = Splits(rest, splits[test_name], "rest", test_name, note)
    elif test_name and (test or len(splits) > 1):
        raise RcnnError(
            f"{dataset.root} has no training split, only {', '.join(splits)}. "
            "Set data.train to one of them, and data.test to another or to nothing."
        )
    else:
        return _hold_out(splits[train_name] if train_name else dataset.samples, holdout, seed, get_digest)
    copies = find_identical_images(result.train, result.test, get_digest=get_digest)
    result = result._replace(excluded=tuple(copies))
    return result if keep_copies else _remove_excluded(result)


def resolve_evaluation_split(dataset: Dataset, split: str | None) -> tuple[str, Samples]:
    """Return the name and samples of `split`.

    It defaults to `val`, `valid` or `test`, or else to all samples of a dataset with at most one split.
    """
    splits = group_by_split(dataset)
    if name := _find_split(splits, split, "--split", EVALUATION_SPLITS):
        return name, splits[name]
    if len(splits) > 1:
        raise RcnnError(f"{dataset.root} has the splits {', '.join(splits)}. Choose one with --split.")
    names = (name for name, samples in splits.items() if len(samples) == len(dataset.samples))
    return next(names, "all"), dataset.samples


def group_by_split(dataset: Dataset) -> dict[str, Samples]:
    """Return the samples per split, sorted by split name. A sample may be in several splits, or in none."""
    splits: dict[str, list[Sample]] = {}
    for sample in dataset.samples:
        for name in sample.splits:
            splits.setdefault(name, []).append(sample)
    return {name: tuple(splits[name]) for name in sorted(splits)}


def _find_split(splits: dict[str, Samples], name: str | None, option: str, defaults: Sequence[str]) -> str:
    """Return the key of `splits` for the value `name` of `option`, or else the first existing default."""
    if not name:
        return next(filter(splits.__contains__, defaults), "")
    normalized = name.strip().lower()
    for alias in (normalized, _SPLIT_ALIASES.get(normalized)):
        if alias in splits:
            return alias
    choices = f"Its splits are: {', '.join(splits)}." if splits else f"It has none: omit {option}."
    raise RcnnError(f"The data has no split '{name}' ({option}). {choices}")


def _remove_excluded(splits: Splits) -> Splits:
    names = {problem.file for problem in splits.excluded}
    remaining = tuple(sample for sample in splits.test if sample.name not in names)
    if not remaining:
        raise RcnnError(
            f"Every image of the split '{splits.test_name}' is identical to a training image, so none can be "
            "evaluated. Add other images to it, or remove it from the dataset to get an automatic holdout."
        )
    return splits._replace(test=remaining)


def _validate_disjoint(splits: dict[str, Samples], train: str, test: str) -> None:
    if shared := [sample.name for sample in splits[train] if test in sample.splits]:
        raise RcnnError(
            f"The splits '{train}' and '{test}' both list {len(shared)} of the images, such as {shared[0]}, "
            f"which would inflate the mAP. Set data.train and data.test to disjoint splits (there are: "
            f"{', '.join(splits)}), or remove '{test}' from the dataset to get an automatic holdout."
        )


def _hold_out(samples: Samples, fraction: float, seed: int, get_digest: GetDigest) -> Splits:
    """Split by a hash of the file name, so that adding an image moves none but those identical to it."""
    duplicates = _find_duplicates(samples, get_digest)
    keys = _merge_keys([strip_augmentation_suffix(get_name(sample.name)) for sample in samples], duplicates)
    if len(set(keys)) == 1:
        keys = _merge_keys([sample.name for sample in samples], duplicates)
    if len(set(keys)) < 2:
        raise RcnnError("Training needs at least two different labeled images: one is held out.")
    hashes = [hash_name(key, salt=seed) for key in keys]
    distinct_hashes = sorted(set(hashes))
    # The threshold differs from `fraction` only if a split would be empty.
    threshold = min(max(fraction, distinct_hashes[0]), distinct_hashes[-2])
    train = tuple(sample for sample, value in zip(samples, hashes, strict=True) if value > threshold)
    test = tuple(sample for sample, value in zip(samples, hashes, strict=True) if value <= threshold)
    note = (
        f"The data has no evaluation split, so {len(test)} of {len(samples)} images are held out, "
        f"chosen by name with seed {seed}."
    )
    return Splits(train, test, "train", HOLDOUT_SPLIT, note)


def _find_duplicates(samples: Samples, get_digest: GetDigest) -> list[list[int]]:
    """Return the indices of each group of identical files. A file with a unique size is not read."""
    sizes = [os.stat(sample.path).st_size for sample in samples]
    size_counts = Counter(sizes)
    groups: dict[str, list[int]] = {}
    for index, size in enumerate(sizes):
        if size_counts[size] > 1:
            groups.setdefault(get_digest(samples[index]), []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _merge_keys(keys: Sequence[str], duplicates: Sequence[Sequence[int]]) -> list[str]:
    """Replace the keys that `duplicates` connect by their shortest, which is usually the original's name."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while key in parents:
            key = parents[key]
        return key

    for group in duplicates:
        root, *others = sorted({find_root(keys[index]) for index in group}, key=lambda key: (len(key), key))
        parents.update(dict.fromkeys(others, root))
    return [find_root(key) for key in keys]
