import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
from experiments import rcnn

from rcnn.inference.model_file import read_model_file, write_model_file
from rcnn.stages.common.errors import RcnnError


def test_model_file_is_plain_safetensors_with_a_version_and_no_path(trained_project):
    with safetensors.safe_open(trained_project.model_path, "numpy") as file:
        metadata = file.metadata()["rcnn"]
        assert file.get_tensor("classifier/weights").shape == (3, 1024)
    assert json.loads(metadata)["version"] == 2
    assert json.loads(metadata)["classes"] == ["disc", "square", "triangle"]
    assert trained_project.directory.name not in metadata


def test_read_model_file_detects_truncation_and_bit_flips(trained_project):
    content = trained_project.model_path.read_bytes()
    path = Path("modified.rcnn")
    header_length = 8 + int.from_bytes(content[:8], "little")
    random = np.random.default_rng(0)
    for offset in [0, *random.integers(header_length, size=40), *random.integers(len(content), size=5)]:
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for corrupted in (content[:offset], flipped):
            path.write_bytes(corrupted)
            with pytest.raises(RcnnError, match="is corrupt"):
                read_model_file(path)


def test_later_format_version_is_reported(trained_project, monkeypatch):
    model_file = read_model_file(trained_project.model_path)
    with monkeypatch.context() as patch:
        patch.setattr("rcnn.inference.model_file.FORMAT_VERSION", 3)
        write_model_file(Path("later.rcnn"), model_file)
    stderr = rcnn("detect", "a.jpg", "--model", "later.rcnn", ok=False).stderr
    assert "format version 3, from a later release" in stderr


def test_pickle_is_rejected_without_being_loaded():
    class FileCreator:
        def __reduce__(self):
            return open, ("loaded.txt", "w")

    Path("pickled.rcnn").write_bytes(pickle.dumps(FileCreator()))
    with pytest.raises(RcnnError, match="not a model file"):
        read_model_file(Path("pickled.rcnn"))
    assert not Path("loaded.txt").exists()
