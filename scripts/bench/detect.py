"""Detection in one image as a whole process, compared with a script of OpenCV's search and PyTorch."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import rcnn
from rcnn.datasets.images.decoding import read_image
from rcnn.stages.common.errors import RcnnError
from scripts.bench.inputs import Inputs
from scripts.bench.measure import MAKE, RCNN, measure_command, measure_function
from scripts.bench.peers.search import compute_opencv_proposals
from scripts.bench.results import API_NAME, Comparison, Row, compare_with_peers
from scripts.bench.workload import Workload

PROPOSAL_COUNT = 200
REPEAT_COUNT = 3


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    proposal_count = PROPOSAL_COUNT * scale
    model_path = inputs.train_small_model()
    image_path = _find_image(inputs, proposal_count)
    assignment = f"proposals.limit={proposal_count}"
    measure = partial(measure_command, repeat_count=REPEAT_COUNT)
    cli = measure(
        "`rcnn detect`",
        [RCNN, "detect", image_path, "--model", model_path, "--device", "cpu", "--set", assignment],
    )
    make = measure(
        "`make detect`",
        [*MAKE, "detect", f"IMAGE={image_path}", f"MODEL={model_path}", "DEVICE=cpu", f"SET={assignment}"],
    )
    peer = measure(
        "OpenCV and PyTorch",
        [sys.executable, "-m", "scripts.bench.peers.detect", image_path, model_path, proposal_count],
    )
    setup = partial(setup_rcnn, image_path=image_path, model_path=model_path, proposal_count=proposal_count)
    api = measure_function(API_NAME, setup, Workload(jobs=inputs.jobs))

    # The API's row has no speed-up, because the peer's time includes startup.
    rows = [
        *compare_with_peers([cli, make], [(peer, 3)]),
        Row(api, role="api", result="model already loaded"),
    ]
    yield Comparison(f"Detection in one image, {proposal_count:,} proposals", rows)


def setup_rcnn(
    workload: Workload, *, image_path: Path, model_path: Path, proposal_count: int
) -> Callable[[], int]:
    detector = rcnn.Detector.load(
        model_path, device="cpu", jobs=workload.jobs, settings={"proposals.limit": proposal_count}
    )
    detector(read_image(image_path).pixels[:64, :64])
    return lambda: len(detector(image_path))


def _find_image(inputs: Inputs, proposal_count: int) -> Path:
    """Return the first image for which both searches give at least `proposal_count` proposals."""
    for sample in inputs.samples:
        image = read_image(sample.path).pixels
        if (
            len(rcnn.selective_search(image, limit=proposal_count)) == proposal_count
            and len(compute_opencv_proposals(image)) >= proposal_count
        ):
            return sample.path
    raise RcnnError(f"No image of {inputs.data} has {proposal_count:,} proposals. Try --size small.")
