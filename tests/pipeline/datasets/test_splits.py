import random
from pathlib import Path

import pytest

from rcnn.datasets.splits import resolve_evaluation_split, resolve_splits
from rcnn.datasets.types import Dataset, Sample
from rcnn.stages.common.errors import RcnnError


def make_dataset(splits_by_name, contents=None):
    """Write one file per key of `splits_by_name`. Its content is its name, unless `contents` overrides it."""
    for name in splits_by_name:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text((contents or {}).get(name, name))
    samples = [
        Sample(name, Path(name), 9, 9, tuple(splits.split()), (), name)
        for name, splits in splits_by_name.items()
    ]
    return Dataset(Path("pets"), "voc", ("cat",), tuple(samples))


def get_names(samples):
    return {sample.name for sample in samples}


def get_holdout_names(images, contents=None, **options):
    splits = resolve_splits(make_dataset(dict.fromkeys(images, ""), contents), **options)
    assert get_names(splits.train) == set(images) - get_names(splits.test)
    assert f"{len(splits.test)} of {len(images)} images are held out" in splits.note
    return get_names(splits.test)


@pytest.mark.parametrize(
    ("splits", "options", "expected"),
    [
        (["train trainval", "val trainval", "test"], {}, ("a", "b")),
        (["train trainval", "val trainval", "test"], {"train": "TrainVal", "test": "test"}, ("ab", "c")),
        (["trainval", "trainval", "test"], {}, ("ab", "c")),
        (["train", "test", "valid"], {}, ("a", "c")),
        (["train", "test", "valid"], {"test": "val"}, ("a", "c")),
        (["", "", "test"], {}, ("ab", "c")),
    ],
)
def test_resolve_splits_selects_named_or_default_splits(splits, options, expected):
    result = resolve_splits(make_dataset(dict(zip("abc", splits, strict=True))), **options)
    assert (get_names(result.train), get_names(result.test)) == tuple(map(set, expected))


@pytest.mark.parametrize(
    ("splits_by_name", "options", "cause"),
    [
        ({"a": "train", "b": "train val"}, {}, "both list 1 of the images, such as b"),
        ({"a": "train", "b": "val"}, {"train": "trian"}, "Its splits are: train, val"),
        ({"a": "test", "b": "val"}, {}, "no training split"),
        ({"a": ""}, {}, "at least two"),
    ],
)
def test_resolve_splits_rejects_unusable_splits(splits_by_name, options, cause):
    with pytest.raises(RcnnError, match=cause):
        resolve_splits(make_dataset(splits_by_name), **options)


@pytest.mark.parametrize("seed", range(5))
def test_resolve_splits_holdout_is_stable_when_images_are_added_or_moved(seed):
    images = [f"IMG_{number}.jpg" for number in random.Random(seed).sample(range(10_000), 1000)]
    expected = get_holdout_names(images, seed=seed)
    assert 160 < len(expected) < 240
    for count in (40, 41, 300):
        assert get_holdout_names(images[:count], seed=seed) == expected & set(images[:count])
    assert get_holdout_names([f"new/{name}" for name in images], seed=seed) == {
        f"new/{name}" for name in expected
    }
    assert get_holdout_names(images, seed=seed + 1) != expected
    assert get_holdout_names(images, seed=seed, holdout=0.1) < expected


def test_resolve_splits_holdout_leaves_no_split_empty():
    for seed in range(30):
        assert len(get_holdout_names(["a.jpg", "b.jpg"], seed=seed)) == 1
        assert len(get_holdout_names(["one/a.jpg", "two/a.jpg"], seed=seed)) == 1


def test_resolve_splits_holdout_keeps_augmented_copies_together():
    test_names = get_holdout_names([f"{number}_jpg.rf.{copy}.jpg" for number in range(50) for copy in "abc"])
    assert len(test_names) == 3 * len({name.partition(".")[0] for name in test_names})


def test_resolve_evaluation_split_selects_named_or_default_split():
    def resolve_names(splits_by_name, split=None):
        name, samples = resolve_evaluation_split(make_dataset(splits_by_name), split)
        return name, get_names(samples)

    assert resolve_names({"a": "", "b": ""}) == ("all", {"a", "b"})
    assert resolve_names({"a": "test", "b": "valid"}) == ("valid", {"b"})
    assert resolve_names({"a": "train", "b": "val"}, "train") == ("train", {"a"})
    with pytest.raises(RcnnError, match="Choose one with --split"):
        resolve_names({"a": "day", "b": "night"})


@pytest.mark.parametrize("seed", range(3))
def test_resolve_splits_holdout_keeps_identical_files_with_their_original(seed):
    originals = [f"{index}.jpg" for index in range(60)]
    expected = get_holdout_names(originals, seed=seed)
    copies = {f"{prefix} {name}": name for name in originals for prefix in ("copy of", "another copy of")}
    test_names = get_holdout_names([*copies, *originals], contents=copies, seed=seed)
    assert test_names == expected | {copy for copy, original in copies.items() if original in expected}


def test_resolve_splits_holdout_merges_a_copy_into_an_augmented_group():
    augmented = [f"{index}.rf.{suffix}.jpg" for index in range(10, 50) for suffix in "ab"]
    copies = {str(index - 10): f"{index}.rf.b.jpg" for index in range(10, 20)}
    test_names = get_holdout_names([*augmented, *copies], contents=copies, holdout=0.5)
    for copy, original in copies.items():
        assert (
            (copy in test_names) == (original in test_names) == (original.replace(".b.", ".a.") in test_names)
        )


def test_resolve_splits_holdout_rejects_copies_of_a_single_image():
    with pytest.raises(RcnnError, match="at least two different"):
        get_holdout_names(["a.jpg", "b.jpg"], contents={"b.jpg": "a.jpg"})


@pytest.mark.parametrize("train_split", ["train", ""])
def test_resolve_splits_excludes_copies_of_training_images(train_split):
    dataset = make_dataset({"a": train_split, "b": "val", "c": "val"}, contents={"b": "a"})
    splits = resolve_splits(dataset)
    assert (get_names(splits.train), get_names(splits.test)) == ({"a"}, {"c"})
    assert [(problem.file, problem.detail) for problem in splits.excluded] == [("b", "a")]
    unfiltered = resolve_splits(dataset, keep_copies=True)
    assert (get_names(unfiltered.test), unfiltered.excluded) == ({"b", "c"}, splits.excluded)


def test_resolve_splits_rejects_a_test_split_of_only_copies():
    with pytest.raises(RcnnError, match="Every image of the split 'val' is identical"):
        resolve_splits(make_dataset({"a": "train", "b": "val"}, contents={"b": "a"}))


def test_resolve_splits_digests_only_files_of_equal_size():
    dataset = make_dataset({"a": "train", "bb": "train", "c": "val", "ddd": "val"})
    digested = []
    resolve_splits(dataset, get_digest=lambda sample: digested.append(sample.name) or sample.name)
    assert digested == ["a", "c"]
