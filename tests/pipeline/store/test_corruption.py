"""A corrupt file in the cache costs time, and never changes a result."""

import pytest

from rcnn.store.run_history import RunHistory, StepRecord
from rcnn.store.stat_cache import StatCache


def iterate_bit_flips(path):
    """Corrupt the file with one flipped bit per iteration, at every byte offset."""
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        yield


def test_stat_cache_ignores_a_corrupt_file(tmp_path, monkeypatch):
    monkeypatch.setattr("rcnn.files.SETTLED_SECONDS", -1)
    image_path = tmp_path / "image.jpg"
    image_path.touch()
    cache_path = tmp_path / "stat-cache"
    stat_cache = StatCache(cache_path)
    stat_cache.get_or_compute("header", image_path, lambda _: [224, 160])
    stat_cache.save()

    def reload_header():
        return StatCache(cache_path).get_or_compute("header", image_path, lambda _: "recomputed")

    assert reload_header() == [224, 160]
    for _ in iterate_bit_flips(cache_path):
        assert reload_header() == "recomputed"


def test_run_history_ignores_and_rewrites_corrupt_records_and_timings(tmp_path):
    history = RunHistory(tmp_path, tmp_path / "data")
    record = StepRecord({"svm.c": 0.25}, {}, {"labels": "12"}, "train", ["34"])
    history.mark_finished("svm", record)
    history.save_timing(record, 12.5, 1)
    for _ in iterate_bit_flips(next(history.directory.glob("svm/*"))):
        assert not list(history.list_records("svm"))
    history.mark_finished("svm", record)
    assert list(history.list_records("svm")) == [record]
    assert history.load_timing(record) == (12.5, 1)
    for _ in iterate_bit_flips(next(tmp_path.glob("ledger/timings/*"))):
        assert history.load_timing(record) == (0, 0)


def test_truncated_run_history_reruns_nothing(project):
    for path in project.cache_directory.glob("ledger/**/*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:20])
    assert project.run_and_list_steps("evaluate") == []


@pytest.mark.parametrize("kind", ["proposals", "pool5", "svm", "regress", "evaluate"])
@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corrupt_artifact_is_rebuilt(project, kind, corruption):
    path = project.cache_directory / min(project.list_artifacts(kind))
    content = path.read_bytes()
    if corruption == "delete":
        path.unlink()
    elif corruption == "truncate":
        path.write_bytes(content[:200])
    else:
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    state, reason = project.get_status()["features" if kind == "pool5" else kind]
    assert state == "missing"
    assert "deleted or corrupted" in reason
    assert len(project.run_and_list_steps("train", "-o", project.model_path)) == 1
    assert path.read_bytes() == content
