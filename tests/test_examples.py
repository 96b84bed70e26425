"""The files in examples/, on the demo's scenes."""

import json

import nbformat
from experiments import MIN_TRAINED_MAP, REPOSITORY, SHARED_CONFIG, Project
from nbclient import NotebookClient

EXAMPLES = REPOSITORY / "examples"


def test_notebook_runs_and_selective_search_beats_random_boxes(tmp_path):
    notebook = nbformat.read(EXAMPLES / "walkthrough.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print([run.metrics.map_voc07 for run in comparison])"))
    options = {"extra_arguments": ["--HistoryManager.hist_file=:memory:"], "timeout": 300}
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, **options).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    selective_search_map, random_map = json.loads(outputs[-1].text)
    assert selective_search_map > MIN_TRAINED_MAP > random_map
    media_types = [media_type for output in outputs for media_type in output.get("data", {})]
    assert media_types.count("image/png") == 3
    assert media_types.count("text/html") >= 3
    assert not any("Warning" in output.get("text", "") for output in outputs)


def test_plugin_file_replaces_three_stages(tmp_path):
    project = Project.create(tmp_path, SHARED_CONFIG)
    settings = "proposals.method=grid", "svm.classifier=logistic", "proposals.limit=400"
    options = "--plugin", EXAMPLES / "my_stages.py", "--set", *settings
    runs = project.run_json("compare", *options, "--grid", "detect.nms_method=greedy,soft,center")["runs"]
    assert len({run["artifact"] for run in runs}) == 3
    assert min(run["map_voc07"] for run in runs) > 0.5
