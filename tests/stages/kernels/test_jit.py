import os
import shutil
import subprocess
import sys
from pathlib import Path

from rcnn.stages.kernels import jit

CALLEE = """
from .jit import kernel
@kernel
def get_value():
    return {}
"""
CALLER = """
from .callee import get_value, kernel
@kernel
def forward_value():
    return get_value()
"""


def test_kernel_caches_outside_the_package_and_recompiles_after_a_callee_edit(tmp_path):
    package = tmp_path / "kernels"
    package.mkdir()
    (package / "__init__.py").touch()  # An installed package would shadow a namespace package.
    shutil.copy(Path(jit.__file__), package)
    (package / "caller.py").write_text(CALLER)

    def get_result_and_cache_hits(value):
        (package / "callee.py").write_text(CALLEE.format(value))
        script = "from kernels.caller import forward_value as f; print(f(), len(f.stats.cache_hits))"
        environment = {**os.environ, "PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(
            [sys.executable, "-B", "-c", script], env=environment, text=True
        ).split()

    assert [get_result_and_cache_hits(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
    assert not list(package.rglob("*.nb*"))
