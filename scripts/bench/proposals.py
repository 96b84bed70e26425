"""Selective search on one core, compared with OpenCV contrib's fast mode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from rcnn.stages.common.settings import ProposalSettings
from rcnn.stages.common.structures import GroundTruth
from rcnn.stages.metrics.proposal_recall import compute_best_overlaps, compute_mabo, compute_recall
from rcnn.stages.proposals import selective_search
from rcnn.store.hdf5 import read_boxes
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.peers.search import setup_opencv
from scripts.bench.results import API_NAME, Comparison, compare_with_peers
from scripts.bench.workload import Workload

IMAGE_COUNT = 15
PROPOSAL_LIMITS = (300, 1000, 2000)
STEP_NAMES = ("proposals-train", "proposals-test")


class ProposalQuality(NamedTuple):
    """Recall at IoU 0.5 and MABO, with one value per entry of `PROPOSAL_LIMITS`."""

    recall: np.ndarray
    mabo: np.ndarray

    def __str__(self) -> str:
        recall, mabo = (" / ".join(f"{value:.3f}" for value in values) for values in self)
        return f"recall {recall}, MABO {mabo}"


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(IMAGE_COUNT * scale - 1)
    spec = replace(spec.with_settings({"proposals.limit": max(PROPOSAL_LIMITS)}), jobs=1)
    workload = spec.create_workload(*STEP_NAMES)
    api = measure_function(API_NAME, setup_rcnn, workload)
    peer = measure_function("OpenCV", setup_opencv, workload)
    commands = spec.measure_stage_commands("proposals")

    stored_proposals = list(map(read_boxes, spec.build_artifacts(*STEP_NAMES)))
    truths = workload.create_ground_truths()
    api_quality, stored_quality, peer_quality = (
        _evaluate_proposals(proposals, truths) for proposals in (api.result, stored_proposals, peer.result)
    )
    limits = " / ".join(f"{limit:,}" for limit in PROPOSAL_LIMITS)
    qualities = api_quality, stored_quality, stored_quality, peer_quality
    rows = compare_with_peers(
        [api, *commands],
        [(peer, 10)],
        results=[f"top {limits}: {quality}" for quality in qualities],
        targets={
            "recall as high": (api_quality.recall >= peer_quality.recall).all(),
            "MABO as high": (api_quality.mabo >= peer_quality.mabo).all(),
        },
    )
    yield Comparison(f"Selective search, one core, {len(workload.samples)} images", rows)


def setup_rcnn(workload: Workload) -> Callable[[], list[np.ndarray]]:
    cv2.setNumThreads(1)
    images = workload.load_images()
    selective_search(images[0][:64, :64], ProposalSettings())
    return lambda: [selective_search(image, workload.settings.proposals) for image in images]


def _evaluate_proposals(proposals: Sequence[np.ndarray], truths: Sequence[GroundTruth]) -> ProposalQuality:
    """Return the quality of each image's ranked `proposals`, ignoring difficult objects."""
    is_evaluated = np.concatenate([~truth.difficult for truth in truths])
    labels = np.concatenate([truth.labels for truth in truths])[is_evaluated]
    recalls = []
    mabos = []
    for limit in PROPOSAL_LIMITS:
        overlaps_per_image = [
            compute_best_overlaps(boxes[:limit], truth.boxes)
            for boxes, truth in zip(proposals, truths, strict=True)
        ]
        overlaps = np.concatenate(overlaps_per_image)[is_evaluated]
        recalls.append(compute_recall(overlaps))
        mabos.append(compute_mabo(overlaps, labels))
    return ProposalQuality(np.array(recalls), np.array(mabos))
