import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from rcnn.files import has_settled
from rcnn.store.hdf5 import encode_hdf5, read_arrays


def test_artifact_is_readable_while_open_in_h5py(tmp_path):
    path = tmp_path / "artifact.h5"
    path.write_bytes(encode_hdf5({"boxes": np.arange(4)}))
    with h5py.File(path) as file:
        assert read_arrays(str(path))["boxes"].tolist() == file["boxes"][()].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("ctime_age", "mtime_age", "expected"),
    [(100, 100, True), (0, 100, False), (100, 0, False), (100, -3600, True)],
    ids=["old", "just copied", "just edited on Windows", "mtime in the future"],
)
def test_has_settled_checks_both_timestamps(ctime_age, mtime_age, expected):
    status = SimpleNamespace(st_ctime=time.time() - ctime_age, st_mtime=time.time() - mtime_age)
    assert has_settled(status) == expected
