"""`Detector.detect_stream`."""

import io
import itertools
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from released_models import SCENE_PATH, extract_model

from rcnn import Detector, RcnnError
from rcnn.stages.common.threads import map_overlapped

SCENE = np.array(Image.open(SCENE_PATH))[::4, ::4]
FRAMES = [SCENE, SCENE[::-1], SCENE[:, ::-1]]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    model_path = extract_model("classic", tmp_path_factory.mktemp("model"))
    return Detector.load(model_path, device="cpu", settings={"proposals.limit": 3})


def reuse_buffer():
    buffer = np.empty_like(SCENE)
    for frame in FRAMES:
        buffer[:] = frame
        yield buffer
    buffer[:] = 0


def reuse_path():
    for frame in FRAMES:
        Image.fromarray(frame).save("frame.png")
        yield "frame.png"
        Path("frame.png").unlink()


def close_files():
    for path in reuse_path():
        with open(path, "rb") as file:
            yield file


def close_pil_images():
    for path in reuse_path():
        with Image.open(path) as image:
            yield image


@pytest.mark.parametrize(
    "create_images", [reuse_buffer, reuse_path, close_files, close_pil_images, lambda: np.stack(FRAMES)]
)
def test_stream_equals_single_calls(detector, create_images):
    expected = [detector(frame, threshold=0) for frame in FRAMES]
    assert expected[0] != expected[1] != expected[2]
    assert list(detector.detect_stream(create_images(), threshold=0)) == expected


def test_endless_stream_reads_one_image_ahead_and_stops_its_thread(detector):
    thread_count = threading.active_count()
    counter = itertools.count()
    stream = detector.detect_stream(SCENE for _ in counter)
    references = [weakref.ref(next(stream)) for _ in range(4)]
    assert next(counter) == 5
    assert [reference() for reference in references[:3]] == [None] * 3
    del stream
    assert threading.active_count() == thread_count


def test_next_item_is_produced_while_the_function_runs():
    barrier = threading.Barrier(2, timeout=30)

    def produce():
        yield "first"
        barrier.wait()

    def process(item):
        barrier.wait()
        return item

    assert [future.result() for future in map_overlapped(process, produce())] == ["first"]


@pytest.mark.parametrize(
    ("bad_image", "message"),
    [("missing.jpg", "missing.jpg"), (b"text", r"images\[2\] is not"), (None, r"images\[2\] must be")],
)
def test_bad_image_raises_after_the_earlier_results(detector, bad_image, message):
    thread_count = threading.active_count()
    results = []
    with pytest.raises(RcnnError, match=message):
        for detections in detector.detect_stream([SCENE, SCENE, bad_image, SCENE]):
            results.append(detections)
    assert (len(results), threading.active_count()) == (2, thread_count)


@pytest.mark.parametrize(
    "image", ["a.jpg", Path("a.jpg"), b"data", io.BytesIO(), SCENE, Image.new("L", (2, 2))]
)
def test_single_image_is_rejected_immediately(detector, image):
    with pytest.raises(RcnnError, match="must be an iterable of images"):
        detector.detect_stream(image)
