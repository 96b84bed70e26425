"""A cache of the parsed dataset, which is valid until one of its input files changes.

Checking the file signatures of 100,000 images is much faster than parsing their labels. A cache file that is
missing, corrupt or written by other code is rebuilt. A dataset that a plugin reads is never cached, because
its input files are unknown.
"""

import marshal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rcnn.datasets.assembly import HeaderReader
from rcnn.datasets.files import is_unchanged, record_file_access
from rcnn.datasets.loader import load_builtin_dataset, load_plugin_dataset
from rcnn.datasets.paths import make_absolute
from rcnn.datasets.types import Dataset, LabeledObject, Problem, Sample
from rcnn.files import digest_value
from rcnn.store.checksummed import read_checksummed, write_checksummed


def load_dataset_cached(
    path: Path, *, format: str = "auto", read_header: HeaderReader, cache_path: Path, code_fingerprint: object
) -> Dataset:
    """Return `load_dataset(path, format=format, read_header=read_header)`, cached in the file `cache_path`.

    `code_fingerprint` is a JSON-serializable value that changes with the loader's source code.
    """
    if dataset := load_plugin_dataset(path, format, read_header=read_header):
        return dataset
    # The key precedes the marshaled data, whose format depends on the Python version.
    key = digest_value([make_absolute(path), format, code_fingerprint, sys.version]).encode()
    if dataset := _read_cache(cache_path, key):
        return dataset
    with record_file_access() as access_log:
        dataset = load_builtin_dataset(path, format, read_header=read_header)
    with suppress(OSError):
        write_checksummed(cache_path, key + marshal.dumps((access_log, _serialize_dataset(dataset))))
    return dataset


def _read_cache(cache_path: Path, key: bytes) -> Dataset | None:
    content = read_checksummed(cache_path)
    if not content or not content.startswith(key):
        return None
    access_log, fields = marshal.loads(memoryview(content)[len(key) :])
    return _deserialize_dataset(fields) if is_unchanged(access_log) else None


def _serialize_dataset(dataset: Dataset) -> tuple[Any, ...]:
    """Return the fields as built-in types, which are all that `marshal` accepts."""
    samples = [
        (name, str(path), width, height, splits, list(map(tuple, objects)), image_id)
        for name, path, width, height, splits, objects, image_id in dataset.samples
    ]
    problems = list(map(tuple, dataset.problems))
    return str(dataset.root), dataset.format, dataset.classes, samples, problems, dict(dataset.category_ids)


def _deserialize_dataset(fields: tuple[Any, ...]) -> Dataset:
    root, format, classes, samples, problems, category_ids = fields
    # Samples are replaced in place, so that the objects are never all in memory twice.
    for index, (name, path, width, height, splits, rows, image_id) in enumerate(samples):
        objects = tuple(map(LabeledObject._make, rows))
        samples[index] = Sample(name, Path(path), width, height, splits, objects, image_id)
    problems = tuple(map(Problem._make, problems))
    return Dataset(Path(root), format, classes, tuple(samples), problems, category_ids)
