"""The reference data and weights in `../shared`, which are not part of the repository."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA = SHARED / "data"
ALEXNET_CONV = SHARED / "weights" / "alexnet-conv.safetensors"

needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="the reference data in ../shared is absent")
