"""A detector in several threads and processes."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from released_models import PRESETS, SCENE_PATH, extract_model

from rcnn import Detector

SCENE = np.array(Image.open(SCENE_PATH))[::2, ::2]
IMAGES = [SCENE, SCENE[::-1, 10:], SCENE[20:, ::-1]]


def load_detector(preset, **settings):
    return Detector.load(extract_model(preset), "cpu", 2, {"proposals.limit": 5} | settings)


def detect_all(detector, image):
    return detector(image, threshold=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_threads_sharing_an_unpickled_detector_match_serial_calls(preset):
    detector = load_detector(preset)
    expected = [detect_all(detector, image) for image in IMAGES]
    assert all(expected)
    unpickled = pickle.loads(pickle.dumps(detector))
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(detect_all, [unpickled] * 6, IMAGES * 2)) == expected * 2


def test_unpickling_reuses_the_networks_of_the_same_detector_only():
    detector = load_detector("classic")
    first, second = (pickle.loads(pickle.dumps(detector)) for _ in range(2))
    assert first.model is second.model
    assert pickle.loads(pickle.dumps(load_detector("classic"))).model is not first.model


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("start_method", "preset"), [("fork", "faster"), ("spawn", "classic")])
def test_process_pool_runs_plugins_that_it_has_not_loaded(request, start_method, preset):
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        request.getfixturevalue("detection_plugin_path").unlink()
        settings = {"proposals.method": "columns", "detect.nms_method": "first", "detect.first.score": 0.625}
        results = pool.map_async(detector := load_detector(preset, **settings), IMAGES, 1).get(timeout=120)
    assert results == list(map(detector, IMAGES))
    assert set(results[0].scores) == {0.625}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_detects_after_its_parent_has_used_openmp():
    detector = load_detector("faster")
    expected = detect_all(detector, SCENE)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(detect_all, (detector, SCENE)).get(timeout=60) == expected
