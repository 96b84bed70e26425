"""Where progress bars show."""

import logging
import sys
from types import SimpleNamespace

import pytest

from rcnn.engine.progress import track_progress


@pytest.mark.parametrize(
    ("shell", "level", "is_shown"),
    [
        (SimpleNamespace(kernel=object()), logging.NOTSET, True),
        (SimpleNamespace(kernel=object()), logging.WARNING, False),
        (SimpleNamespace(), logging.NOTSET, False),
        (None, logging.NOTSET, False),
    ],
    ids=["notebook", "silenced notebook", "IPython terminal", "script"],
)
def test_bar_shows_by_default_only_in_a_notebook(monkeypatch, caplog, capsys, shell, level, is_shown):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    caplog.set_level(level, "rcnn")
    with track_progress("svm", 4) as progress:
        progress.update()
    stdout, stderr = capsys.readouterr()
    assert ("svm:   0%" in stdout) == bool(stdout) == is_shown
    assert not stderr
