"""The history of each dataset's runs, which `status`, `--touch`, `finetune.keep` and `clean` read."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rcnn.files import digest_bytes, digest_value, write_atomic
from rcnn.store.checksummed import read_checksummed, write_checksummed


class StepRecord(NamedTuple):
    """One run of a step: the settings, code digests and input digests that determine its artifact keys."""

    settings: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]
    split: str
    keys: list[str]


class RunHistory:
    """One dataset's records, in `CACHE/ledger/DATASET/STEP/DIGEST.{started,finished}`."""

    def __init__(self, cache_directory: Path, dataset_path: Path) -> None:
        self.root = cache_directory / "ledger"
        self.directory = self.root / digest_bytes(os.fsencode(dataset_path))

    def create_directory(self) -> None:
        """Create the dataset's directory, and tag the history as a cache for backup tools."""
        self.directory.mkdir(parents=True, exist_ok=True)
        tag_path = self.root / "CACHEDIR.TAG"
        if not tag_path.exists():
            write_atomic(tag_path, b"Signature: 8a477f597d28d172789f06886806bc55\n")

    def mark_started(self, step_name: str, record: StepRecord) -> None:
        """Claim the record's artifacts against another dataset's `clean`. Hold the history lock."""
        self._write_record(step_name, record, "started")

    def mark_finished(self, step_name: str, record: StepRecord) -> None:
        """Record that all of the record's artifacts exist."""
        self._write_record(step_name, record, "finished").with_suffix(".started").unlink(missing_ok=True)

    def list_records(self, step_name: str, *, include_unfinished: bool = False) -> Iterator[StepRecord]:
        """Yield a step's records, the latest first."""
        timestamps = {}
        for path in self.directory.glob(
            f"{step_name}/*" if include_unfinished else f"{step_name}/*.finished"
        ):
            with suppress(FileNotFoundError):
                timestamps[path] = path.stat().st_mtime_ns
        return filter(None, map(_read_record, sorted(timestamps, key=timestamps.__getitem__, reverse=True)))

    def list_step_names(self) -> list[str]:
        """Return the names of the steps that have a record."""
        return sorted({path.parent.name for path in self.directory.glob("*/*.*ed")})

    def get_exclusive_keys(self) -> set[str]:
        """Return the artifact keys that this dataset has used and no other has."""
        dataset_keys: set[str] = set()
        other_keys: set[str] = set()
        # In this order, because a record that finishes meanwhile moves from the first state to the second.
        for state in "started", "finished":
            for path in self.root.glob(f"*/*/*.{state}"):
                if record := _read_record(path):
                    (dataset_keys if path.parents[1] == self.directory else other_keys).update(record.keys)
        return dataset_keys - other_keys

    def remove_keys(self, keys: set[str]) -> None:
        """Remove deleted artifacts' keys from all records, and drop the records that become empty."""
        for path in list(self.directory.glob("*/*.*ed")):
            record = _read_record(path)
            if record and keys.intersection(record.keys):
                timestamp = path.stat().st_mtime_ns
                path.unlink()
                if remaining_keys := [key for key in record.keys if key not in keys]:
                    record = record._replace(keys=remaining_keys)
                    self._write_record(path.parent.name, record, path.suffix[1:], timestamp)

    def save_timing(self, record: StepRecord, seconds: float, artifact_count: int) -> None:
        """Record that building `artifact_count` of the record's artifacts took `seconds`."""
        write_checksummed(self._get_timing_path(record), json.dumps([seconds, artifact_count]).encode())

    def load_timing(self, record: StepRecord) -> tuple[float, int]:
        """Return what `save_timing` last recorded, or zeros."""
        seconds, artifact_count = json.loads(read_checksummed(self._get_timing_path(record)) or "[0, 0]")
        return seconds, artifact_count

    def save_image_digests(self, key: str, digests: Iterable[str]) -> None:
        """Record the digests of the images that the network with this artifact key was trained on."""
        if not self.load_image_digests(key):
            _write_set(self.directory / "training-images" / key, digests)

    def load_image_digests(self, key: str) -> set[str]:
        """Return what `save_image_digests` recorded, or an empty set if that is missing or corrupt."""
        return _read_set(self.directory / "training-images" / key)

    def save_latest_run(self, preset_name: str, keys: set[str], *, is_complete: bool) -> None:
        """Record the artifact keys of a preset's latest run, unless the recorded run includes them all.

        The latest complete run is recorded separately, so that a partial run does not displace it.
        """
        for name in ("any", "evaluated") if is_complete else ("any",):
            path = self.directory / "latest-runs" / f"{preset_name}-{name}"
            if not keys <= _read_set(path):
                _write_set(path, keys)

    def load_latest_run_keys(self) -> set[str]:
        """Return the artifact keys of the latest runs of all presets on this dataset."""
        return set().union(*map(_read_set, self.directory.glob("latest-runs/*")))

    def _get_timing_path(self, record: StepRecord) -> Path:
        return self.root / "timings" / digest_value(record.keys)

    def _write_record(self, step_name: str, record: StepRecord, state: str, timestamp: int = 0) -> Path:
        content = json.dumps(record._asdict()).encode()
        path = self.directory / step_name / f"{digest_value(record)}.{state}"
        if not path.exists() or path.read_bytes() != content:
            write_atomic(path, content)
        # The file system's clock is too coarse to order runs that follow each other closely.
        timestamp = timestamp or time.time_ns()
        os.utime(path, ns=(timestamp, timestamp))
        return path


def _read_record(path: Path) -> StepRecord | None:
    """Return None if the file is missing, or does not match the checksum in its name."""
    try:
        record = StepRecord(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return record if digest_value(record) == path.stem else None


def _write_set(path: Path, digests: Iterable[str]) -> None:
    write_checksummed(path, "\n".join(digests).encode())


def _read_set(path: Path) -> set[str]:
    return set((read_checksummed(path) or b"").decode().split())
