import gc
import os
import sys

import pytest

from rcnn.stages.common.components import REGISTRIES

# As the command line sets them, because tests run in parallel.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A full collection traverses the million objects of the imported libraries.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path_factory, monkeypatch):
    """Hide a developer's rcnn.toml, model and cache from every test."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def isolate_plugins(tmp_path_factory, monkeypatch):
    """Unregister a test's plugins, and forget the modules that it loaded from temporary files."""
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "_components", dict(registry._components))
    monkeypatch.setattr(sys, "path", list(sys.path))
    names_before = set(sys.modules)
    yield
    for name in sys.modules.keys() - names_before:
        path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(path).startswith(str(tmp_path_factory.getbasetemp())):
            del sys.modules[name]
