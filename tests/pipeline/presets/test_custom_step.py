"""A new stage is one `Step` class and one line in a preset."""

import numpy as np

from rcnn import Detector
from rcnn.engine.step import Step
from rcnn.inference.model_file import read_model_file
from rcnn.presets.classic import ClassicPreset
from rcnn.store.hdf5 import encode_hdf5, read_arrays, read_boxes


class ProposalCountStep(Step):
    kind = "counts"
    stage = "counts"
    setting_keys = ("regress.min_iou",)

    def run(self, context):
        counts = np.array([len(read_boxes(path)) for path in context.inputs["proposals"]])
        return encode_hdf5({"counts": counts, "min_iou": np.array([context.settings.regress.min_iou])})

    def export_model_parts(self, settings, paths, inputs):
        return {"statistics": read_arrays(paths[0])}


def build_extended_graph(preset, settings, build_graph=ClassicPreset.build_graph):
    graph = build_graph(preset, settings)
    graph.evaluate.dependencies["counts"] = ProposalCountStep(proposals=graph.recall.dependencies["train"])
    return graph


def test_custom_step_runs_has_a_status_and_exports_its_arrays(project, monkeypatch):
    monkeypatch.setattr(ClassicPreset, "build_graph", build_extended_graph)
    assert project.get_status()["counts"][0] == "missing"
    assert project.run_and_list_steps("train", "-o", project.model_path) == ["counts", "evaluate"]
    assert project.get_status()["counts"] == ("fresh", "up to date")
    status = project.get_status("--set", "regress.min_iou=0.5")
    assert status["counts"] == ("stale", "regress.min_iou changed from 0.6 to 0.5")

    arrays = read_model_file(project.model_path).parts["statistics"]
    assert arrays["counts"].tolist() == [60] * 16
    assert arrays["min_iou"].tolist() == [0.6]
    assert len(Detector.load(project.model_path)(project.get_image_path("val000")))
