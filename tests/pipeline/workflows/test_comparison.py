"""`rcnn compare`."""

import pytest
from experiments import parse_executed_steps

from rcnn.stages.common.errors import RcnnError
from rcnn.workflows.comparison import parse_grid

SEEDS = ",".join(map(str, range(15)))


def test_compare_reuses_shared_steps_and_agrees_with_evaluate(project):
    options = "--grid", "svm.c=0.01,0.0001", "detect.nms=0.3,0.9"
    result = project.run("compare", *options)
    assert parse_executed_steps(result.stderr) == ["evaluate", "svm", "evaluate", "evaluate"]
    expected = project.run_json("evaluate", "--set", "svm.c=0.0001", "detect.nms=0.9")["map_voc07"]
    assert result.stdout.splitlines()[-1].split()[1:6:2] == ["0.0001", "0.9", f"{100 * expected:.1f}"]
    assert project.run_json("compare", *options)["runs"][-1]["map_voc07"] == expected


def test_compare_marks_a_failed_combination_with_its_error(project):
    lines = project.run("compare", "--grid", "svm.layer=fc7,pool5").stdout.splitlines()
    assert "not run (1)" in lines[2]
    assert "not run" not in lines[3]
    assert "lacks fc6, fc7" in lines[-1]
    assert "lacks fc6" in project.run("compare", "--grid", "svm.layer=fc7,fc6", ok=False).stderr


def test_parse_grid_keeps_bracketed_lists():
    assert parse_grid(["Preset=fast proposals.scales=[50,100], [80]"]) == [
        {"preset": "fast", "proposals.scales": "[50,100]"},
        {"preset": "fast", "proposals.scales": "[80]"},
    ]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("svm.c=1,x", "must be a number"),
        ("svm.c=1 svm.c=2", "twice"),
        (f"data.seed={SEEDS} rpn.seed={SEEDS}", "225 combinations"),
    ],
)
def test_parse_grid_rejects_an_invalid_grid(argument, message):
    with pytest.raises(RcnnError, match=message):
        parse_grid([argument])
