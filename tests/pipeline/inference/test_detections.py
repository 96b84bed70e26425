"""`rcnn.Detections`."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from rcnn import Detections, RcnnError

BOXES = [[10, 30, 50, 70], [60, 40, 90, 90], [5, 5, 9, 9]]
DETECTIONS = Detections(BOXES, ["cat", "dog", "cat"], [0.9, 0.5, 0.25])


@pytest.mark.parametrize("index", [1, -2, np.int64(1), np.uint8(1), np.array(1)])
def test_integer_index_gives_one_detection(index):
    box, label, score = DETECTIONS[index]
    assert (box.tolist(), label, score) == (BOXES[1], "dog", 0.5)
    assert (box.dtype, type(label), type(score)) == (np.float32, str, float)


@pytest.mark.parametrize(
    "index",
    [slice(None, None, 2), [0, 2], np.array([0, -1]), [True, False, True], DETECTIONS.labels == "cat"],
)
def test_other_index_selects_rows(index):
    assert DETECTIONS[index] == Detections([BOXES[0], BOXES[2]], ["cat", "cat"], [0.9, 0.25])
    assert DETECTIONS[index] != DETECTIONS


def test_iteration_gives_every_row():
    rows = [(detection.box.tolist(), detection.label, detection.score) for detection in DETECTIONS]
    assert rows == [(BOXES[0], "cat", 0.9), (BOXES[1], "dog", 0.5), (BOXES[2], "cat", 0.25)]
    with pytest.raises(IndexError):
        DETECTIONS[3]


def test_to_dict_round_trips_through_json():
    values = json.loads(json.dumps(DETECTIONS.to_dict()))
    assert values == {"boxes": BOXES, "labels": ["cat", "dog", "cat"], "scores": [0.9, 0.5, 0.25]}
    empty = Detections(**DETECTIONS[[]].to_dict())
    assert (empty.boxes.shape, empty.labels.dtype.kind, list(empty)) == ((0, 4), "U", [])


def test_constructor_rejects_mismatched_shapes():
    with pytest.raises(RcnnError, match=r"got \(3, 4\), \(1,\) and \(1,\)"):
        Detections(BOXES, ["cat"], [0.5])


def test_repr_counts_the_classes():
    assert repr(DETECTIONS) == "<Detections n=3 {'cat': 2, 'dog': 1}>"
    assert len(repr(Detections(np.ones((500, 4)), np.arange(500).astype(str), np.ones(500)))) < 80


def test_html_table_is_escaped_and_truncated():
    table = ElementTree.fromstring(Detections(BOXES[:1] * 25, ["<b>&"] * 25, [0.5] * 25)._repr_html_())
    _, *rows = table.findall(".//tr")
    assert [[cell.text for cell in row] for row in rows] == [["<b>&", "0.500", "10", "30", "50", "70"]] * 20
    assert table.findtext(".//caption") == "The first 20 of 25 detections"


def test_draw_outlines_each_class_in_its_own_color_on_a_copy():
    image = np.zeros((100, 100, 3), np.uint8)
    drawing = DETECTIONS[:2].draw(image)
    assert len({drawing.getpixel((30, 70)), drawing.getpixel((75, 90)), (0, 0, 0)}) == 3
    assert drawing.getpixel((30, 55)) == (0, 0, 0)
    assert not image.any()
    assert not np.array(DETECTIONS[:0].draw(image)).any()
