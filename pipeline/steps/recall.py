"""How well the proposals cover the objects of each split."""

from collections.abc import Mapping
from typing import Any

from rcnn.engine.context import StepContext
from rcnn.engine.step import ExternalInput, Step

# Below this recall, the proposals limit the detector.
MIN_RECALL = 0.7


class RecallStep(Step):
    kind = "recall"
    stage = "recall"
    external_inputs = (ExternalInput.LABELS, ExternalInput.CLASSES)

    def __init__(self, proposals: Mapping[str, Step]) -> None:
        super().__init__(split="all", train=proposals["train"], test=proposals["test"])

    def run(self, context: StepContext) -> bytes:
        import numpy as np

        from rcnn.datasets.ground_truth import create_ground_truth
        from rcnn.stages.metrics.proposal_recall import compute_best_overlaps, compute_mabo, compute_recall
        from rcnn.store.hdf5 import encode_hdf5, read_boxes

        samples = iter(context.samples)
        groups = {}
        summary = {}
        for split in "train", "test":
            rows = []
            proposal_count = 0
            for proposals in map(read_boxes, context.inputs[split]):
                truth = create_ground_truth(next(samples), context.classes)
                rows.append(
                    (
                        compute_best_overlaps(proposals, truth.boxes[~truth.difficult]),
                        truth.labels[~truth.difficult],
                    )
                )
                proposal_count += len(proposals)
            overlaps, labels = map(np.concatenate, zip(*rows, strict=True))
            groups[split] = {"overlaps": overlaps, "labels": labels}
            summary[split] = {
                "boxes": proposal_count / len(rows),
                "objects": len(overlaps),
                "recall": compute_recall(overlaps),
                "mabo": compute_mabo(overlaps, labels),
            }
        return encode_hdf5(groups, summary=summary)

    def format_summary(self, summary: Mapping[str, Any]) -> list[str]:
        splits = {"Training": summary["train"], "Evaluation": summary["test"]}
        template = "{} images: {boxes:,.0f} proposals each; recall {recall:.3f} at IoU 0.5, MABO {mabo:.3f}"
        lines = [template.format(title, **metrics) for title, metrics in splits.items()]
        if any(metrics["objects"] and metrics["recall"] < MIN_RECALL for metrics in splits.values()):
            lines.append(
                "Many objects have no proposal, and cannot be detected. Raise proposals.limit; "
                "for small objects, raise proposals.size or lower proposals.min_side."
            )
        return lines
