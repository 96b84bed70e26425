"""DINOv2's feature maps of whole images, compared with timm in plain PyTorch."""

from collections.abc import Callable, Iterator

import numpy as np

from rcnn.stages.backbones.spec import DINOV2, load_network
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings, FeatureSettings
from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.stages.feature_maps import preprocess_image
from scripts.bench.inputs import Inputs
from scripts.bench.measure import measure_function
from scripts.bench.results import API_NAME, Comparison, compare_with_peers
from scripts.bench.similarity import MIN_COSINE, compute_cosines
from scripts.bench.workload import Workload

IMAGE_COUNT = 6
PATCH_SIZE = 14


def run_benchmark(inputs: Inputs, scale: int) -> Iterator[Comparison]:
    workload = Workload(jobs=inputs.jobs, samples=inputs.samples[: IMAGE_COUNT * scale])
    api = measure_function(API_NAME, setup_rcnn, workload)
    peer = measure_function("timm", setup_timm, workload)
    cosine = compute_cosines(api.result, peer.result).min()
    rows = compare_with_peers(
        [api],
        [(peer, 2)],
        results=[f"minimum cosine to timm {cosine:.5f}", ""],
        targets={"same features": cosine >= MIN_COSINE},
    )
    yield Comparison(f"DINOv2 feature maps, {len(workload.samples)} images", rows)


def setup_rcnn(workload: Workload) -> Callable[[], np.ndarray]:
    backbone = BackboneSettings(name=DINOV2)
    network = load_network("maps", load_weights(backbone), backbone, device="cpu")

    def compute_patch_features(image: np.ndarray) -> np.ndarray:
        feature_map = network.compute_feature_map(image, jobs=1)
        return feature_map.reshape(-1, feature_map.shape[-1])

    return _setup_image_loop(workload, compute_patch_features)


def setup_timm(workload: Workload) -> Callable[[], np.ndarray]:
    import timm
    import torch

    torch.set_num_threads(1)
    model = timm.create_model(DINOV2.removeprefix("timm/"), pretrained=True, dynamic_img_size=True).eval()

    @torch.inference_mode()
    def compute_patch_features(image: np.ndarray) -> np.ndarray:
        return model.forward_features(torch.from_numpy(image).permute(2, 0, 1)[None])[0, 1:].numpy()

    return _setup_image_loop(workload, compute_patch_features)


def _setup_image_loop(
    workload: Workload, compute_patch_features: Callable[[np.ndarray], np.ndarray]
) -> Callable[[], np.ndarray]:
    """Warm up, and return a function that computes `(patches, channels)` features, one image per thread."""
    images = [preprocess_image(image, PATCH_SIZE, FeatureSettings()) for image in workload.load_images()]
    compute_patch_features(images[0])

    @limit_blas_threads()
    def compute_all_features() -> np.ndarray:
        return np.concatenate(list(thread_map(compute_patch_features, images, workload.jobs)))

    return compute_all_features
