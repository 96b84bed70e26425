"""`rcnn download`, against a local server."""

from pathlib import Path

import pytest
from experiments import rcnn
from torchvision.datasets import VOCDetection

from rcnn.datasets.loader import load_dataset


@pytest.mark.parametrize(("year", "splits"), [("2007", ["test", "train"]), ("2012", ["train"])])
def test_download_output_loads_in_rcnn_and_torchvision(server, year, splits):
    directory = Path(rcnn("download", f"voc{year}").stdout.strip())
    assert directory == Path(f"data/VOCdevkit/VOC{year}")
    assert [split for sample in load_dataset(directory).samples for split in sample.splits] == splits
    [(_, target)] = VOCDetection("data", year, "train")
    assert target["annotation"]["object"][0]["name"] == "cat"


def test_download_keeps_an_existing_directory(server):
    labels = Path(rcnn("download", "voc2012", "-o", "here").stdout.strip(), "Annotations/train.xml")
    labels.write_text("corrected")
    server.fetched.clear()
    assert "exists already" in rcnn("download", "voc2012", "-o", "here").stderr
    assert (labels.read_text(), server.fetched) == ("corrected", [])


@pytest.mark.parametrize(("served", "cause"), [({"/2007-test": b"other"}, "official checksum"), ({}, "404")])
def test_download_reports_the_remedy_and_resumes_after_a_failure(server, served, cause):
    archive = server.files.pop("/2007-test")
    server.files |= served
    message = rcnn("download", "voc2007", ok=False).stderr
    assert cause in message and "save it as data/VOCtest_06-Nov-2007.tar" in message
    assert [path.name for path in Path("data").iterdir()] == ["VOCtrainval_06-Nov-2007.tar"]
    server.files["/2007-test"] = archive
    server.fetched.clear()
    rcnn("download", "voc2007")
    assert set(server.fetched) == {"/2007-test"}


def test_download_times_out(server, monkeypatch):
    monkeypatch.setattr("rcnn.stages.common.process_state.DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    server.send_enabled.clear()
    assert "timed out" in rcnn("download", "voc2012", ok=False).stderr


def test_download_verifies_and_uses_an_existing_archive(server):
    archive = Path("VOCtrainval_11-May-2012.tar")
    archive.write_bytes(b"something else")
    assert "does not have the official checksum" in rcnn("download", "voc2012", "-o", ".", ok=False).stderr
    assert archive.read_bytes() == b"something else"
    archive.write_bytes(server.files["/2012"])
    rcnn("download", "voc2012", "-o", ".")
    assert server.fetched == [] and Path("VOCdevkit/VOC2012/JPEGImages/train.jpg").is_file()
