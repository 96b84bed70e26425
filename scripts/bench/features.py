"""Warping and AlexNet up to fc7, compared with PyTorch and ONNX Runtime, and the size of stored features."""

import os
from collections.abc import Callable, Iterator

import h5py
import numpy as np

from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.quantization import QuantizedFeatures
from rcnn.stages.warp import warp_regions
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.peers import features as peers
from scripts.bench.peers.crops import resize_crops
from scripts.bench.results import API_NAME, Comparison, Row, compare_with_peers
from scripts.bench.similarity import MIN_COSINE, compute_cosines
from scripts.bench.workload import Workload

IMAGE_COUNT = 2
STORAGE_IMAGE_COUNT = 20
MAX_BYTES_PER_PROPOSAL = 5000


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(IMAGE_COUNT * scale - 1)
    workload = spec.create_workload("pool5-train", "pool5-test")
    weights_path = workload.settings.backbone.weights
    peers.export_onnx(weights_path)
    api = measure_function(API_NAME, setup_rcnn, workload)
    pytorch = measure_function("PyTorch", peers.setup_pytorch, workload)
    onnx_runtime = measure_function("ONNX Runtime", peers.setup_onnx_runtime, workload)
    commands = spec.measure_stage_commands("features")

    # rcnn and the peers have separate references, because `cv2.resize` rounds the crop edges to whole pixels.
    forward = peers.create_pytorch_forward(weights_path)
    proposals = workload.load_proposals()
    image = workload.load_images()[0]
    boxes = proposals[0][: peers.VERIFIED_BOX_COUNT]
    expected = forward(warp_regions(image, boxes, workload.settings.warp).transpose(0, 3, 1, 2))
    peer_expected = forward(resize_crops(image, boxes))
    stored = _read_features(spec.build_artifacts("fc-train")[0], "fc7")[: len(boxes)]
    cosines = [compute_cosines(features, expected).min() for features in (api.result, stored, stored)]
    cosines += [compute_cosines(peer.result, peer_expected).min() for peer in (pytorch, onnx_runtime)]
    rows = compare_with_peers(
        [api, *commands],
        [(pytorch, 3), (onnx_runtime, 2)],
        results=[f"minimum cosine to torchvision {cosine:.6f}" for cosine in cosines],
        targets={"same features": cosines[0] >= MIN_COSINE},
    )
    yield Comparison(f"Warp and AlexNet to fc7, {sum(map(len, proposals)):,} boxes", rows)


def setup_rcnn(workload: Workload) -> Callable[[], np.ndarray]:
    settings = workload.settings
    jobs = workload.jobs
    extractor = FeatureExtractor(load_weights(settings.backbone), settings.backbone, storage="float32")

    @limit_blas_threads()
    def compute_fc7(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        pool5 = extractor.extract_pool5(image, boxes, settings.warp, jobs=jobs)
        # One image is a single batch of `extract_layer`, so it is split to occupy all cores.
        shards = map(QuantizedFeatures, np.array_split(pool5.codes, jobs), np.array_split(pool5.scale, jobs))
        outputs = thread_map(lambda shard: extractor.extract_layer(shard, "fc7").codes, shards, jobs)
        return np.concatenate(list(outputs))

    return peers.setup_image_loop(workload, compute_fc7)


def run_storage_benchmark(inputs: Inputs) -> Iterator[Comparison]:
    spec = inputs.create_subset_spec(STORAGE_IMAGE_COUNT - 1)
    bytes_by_layer = {}
    for layer, step_name in ("pool5", "pool5-train"), ("fc7", "fc-train"):
        paths = spec.build_artifacts(step_name)
        proposal_count = sum(len(_read_features(path, layer)) for path in paths)
        bytes_by_layer[layer] = sum(map(os.path.getsize, paths)) / proposal_count
    total_bytes = sum(bytes_by_layer.values())
    terms = " + ".join(f"{layer} {byte_count:,.0f}" for layer, byte_count in bytes_by_layer.items())
    row = Row(
        None,
        role="api",
        result=f"{terms} bytes, read by plain h5py",
        targets={f"{MAX_BYTES_PER_PROPOSAL:,} bytes": total_bytes <= MAX_BYTES_PER_PROPOSAL},
    )
    yield Comparison(f"Stored features, {total_bytes:,.0f} bytes per proposal", [row])


def _read_features(path: str, layer: str) -> np.ndarray:
    with h5py.File(path) as file:
        return file[layer][()] * file["scale"][()][:, None]
