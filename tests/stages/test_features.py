import subprocess
import sys

import numpy as np
import pytest

from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.backbones.winograd_alexnet import CROPS_PER_TASK
from rcnn.stages.common.settings import BackboneSettings, WarpSettings
from rcnn.stages.common.threads import limit_blas_threads
from rcnn.stages.features import FeatureExtractor
from rcnn.stages.ops.boxes import as_boxes

SMALL_WARP = WarpSettings(size=63, context=4)
RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (80, 100, 3), np.uint8)
BOXES = as_boxes(np.sort(RNG.uniform(0, 80, (CROPS_PER_TASK + 5, 2, 2)), axis=1))


@pytest.fixture(scope="module", params=["fast", "plain"])
def extractor(request):
    settings = BackboneSettings(weights="random", engine=request.param)
    with limit_blas_threads():
        yield FeatureExtractor(load_weights(settings), settings)


def test_extract_pool5_preserves_the_order_for_any_number_of_jobs(extractor):
    pool5 = extractor.extract_pool5(IMAGE, BOXES, SMALL_WARP).codes
    assert np.array_equal(extractor.extract_pool5(IMAGE, BOXES, SMALL_WARP, jobs=2).codes, pool5)
    np.testing.assert_allclose(
        extractor.extract_pool5(IMAGE, BOXES[::-9], SMALL_WARP).codes, pool5[::-9], atol=1e-4
    )


def test_extract_pool5_mirrored_matches_the_mirrored_image(extractor):
    mirrored_boxes = BOXES[:3, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [100, 0, 100, 0]
    expected = extractor.extract_pool5(IMAGE[:, ::-1], mirrored_boxes, SMALL_WARP)
    actual = extractor.extract_pool5(IMAGE, BOXES[:3], SMALL_WARP, mirrored=True)
    np.testing.assert_allclose(actual.codes, expected.codes, atol=2e-3)


def test_extract_pool5_accepts_no_boxes(extractor):
    pool5 = extractor.extract_pool5(IMAGE, BOXES[:0], WarpSettings())
    assert (pool5.codes.shape, pool5.codes.dtype) == ((0, 9216), np.float32)


def test_feature_extractor_imports_no_torch_on_the_fast_engine():
    script = """
import sys
from rcnn.stages.backbones.weights import load_weights
from rcnn.stages.common.settings import BackboneSettings
from rcnn.stages.features import FeatureExtractor
settings = BackboneSettings(weights="random")
FeatureExtractor(load_weights(settings), settings)
print([name for name in sys.modules if name.startswith(("torch", "rcnn.stages.training"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
