"""A plugin's fingerprint changes with what the function uses, and with nothing else."""

import os
import subprocess
import sys

import pytest

from rcnn.store.plugin_fingerprints import fingerprint_function

CELL = '''
import dataclasses, functools, logging, threading
import numpy as np

SIZE = 8
UNUSED = 100
NAMES = {"a", "b", "c"}
TABLE = np.arange(3)
OPTIONS = {"gain": [1.5]}
LOCK = threading.Lock()
LOGGER = logging.getLogger("cell")

def unrelated():
    return UNUSED + 200

@functools.cache
def compute_factorial(n):
    return 1 if n < 2 else n * compute_factorial(n - 1)

@dataclasses.dataclass
class Scaler:
    """A class's docstring."""
    factor: int = 21
    def apply(self, x):
        return x * self.factor + self.offset
    @property
    def offset(self):
        return 22
    @staticmethod
    def get_bias():
        return 23

def create_adder(amount):
    return lambda x: x + amount

add = create_adder(31)
scale = functools.partial(Scaler(41).apply)

def plugin(image, margin=51):
    """The plugin's docstring."""
    import scipy.ndimage
    class Local:
        value = 61
    with LOCK:
        LOGGER.info("called")
    values = [SIZE + item for item in TABLE]
    return np.sum(values), NAMES, OPTIONS, compute_factorial(3), add(1), scale(2), Local
'''


def fingerprint_cell(source):
    """Run `source` as a notebook does: in `__main__`, with no file."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint_function(namespace["plugin"])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("SIZE = 8", "SIZE = 8.0"),
        ('"c"', '"d"'),
        ("arange(3)", "arange(4)"),
        ("1.5", "2.5"),
        ("n < 2", "n <= 2"),
        ("np.sum", "np.prod"),
        ("SIZE + item", "SIZE - item"),
        ("x * self", "x / self"),
        *((str(number), "99") for number in (21, 22, 23, 31, 41, 51, 61)),
    ],
)
def test_edit_of_used_code_or_value_changes_the_fingerprint(before, after):
    assert fingerprint_cell(CELL.replace(before, after)).digest != fingerprint_cell(CELL).digest


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("100", "101"),
        ("200", "201"),
        ("import numpy as np", "import numpy as np\n\n# A comment moves all later lines.\n"),
        ("docstring", "description"),
        ('"""The plugin\'s docstring."""', ""),
        ("np.sum(values)", "np.sum(\n        values\n    )"),
    ],
)
def test_other_edit_keeps_the_fingerprint(before, after):
    assert before in CELL
    assert fingerprint_cell(CELL.replace(before, after)).digest == fingerprint_cell(CELL).digest


def test_fingerprint_names_the_libraries():
    assert {"numpy", "scipy.ndimage"} <= fingerprint_cell(CELL).library_names


def test_fingerprint_is_the_same_in_another_process():
    script = (
        f"{CELL}\nfrom rcnn.store.plugin_fingerprints import *\nprint(fingerprint_function(plugin).digest)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert output.strip() == fingerprint_cell(CELL).digest


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\ndef plugin(): return helpers.used()",
        "from helpers import used\ndef plugin(): return used()",
        "def plugin():\n    from helpers import used\n    return used()",
    ],
)
def test_fingerprint_follows_the_used_functions_of_another_user_file(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_digest(used, unused):
        (tmp_path / "helpers.py").write_text(f"def used(): return {used}\ndef unused(): return {unused}")
        sys.modules.pop("helpers", None)
        return fingerprint_cell(source).digest

    assert compute_digest(1, 1) == compute_digest(1, 2) != compute_digest(2, 1)
