import json
import random

import pytest

from rcnn.datasets.results import read_coco_results
from rcnn.stages.common.errors import RcnnError

BOX = [10, 20, 40, 40]


def read_results(builder, category_ids, expected_ids, predicted_ids, **row_overrides):
    """Write one image per object, and an exact detection of it unless its predicted id is None."""
    images = {f"{index}.jpg": [(category_id, *BOX)] for index, category_id in enumerate(expected_ids)}
    builder.write_coco(
        "labels.json", images, {category_id: f"class{category_id}" for category_id in category_ids}
    )
    rows = [
        {"image_id": index, "category_id": category_id, "bbox": BOX, "score": 0.9} | row_overrides
        for index, category_id in enumerate(predicted_ids)
        if category_id is not None
    ]
    builder.write("../results.json", json.dumps(rows))
    dataset = builder.load(require_images=False)
    return read_coco_results(builder.path / "../results.json", dataset, dataset.samples)


@pytest.mark.parametrize(
    ("category_ids", "expected_ids", "predicted_ids", "offset"),
    [
        ([1], [1], [0], "-1"),
        ([0], [0], [1], r"\+1"),
        ([1, 2], [1, 2], [0, 1], "-1"),
        ([0, 1], [0, 1], [1, 2], r"\+1"),
        ([1, 2, 3, 4], [2, 3], [1, 2], "-1"),
        ([1, 2, 3], [1, 2, 3] * 5 + [1, 2], [0, 1, 2] * 5 + [1, 70], "-1"),
    ],
)
def test_read_coco_results_rejects_offset_category_ids(
    builder, category_ids, expected_ids, predicted_ids, offset
):
    with pytest.raises(RcnnError, match=f"offset by {offset} "):
        read_results(builder, category_ids, expected_ids, predicted_ids)


@pytest.mark.parametrize(
    ("expected_ids", "predicted_ids"),
    [
        ([1, 2, 3], [None, 2, None]),
        ([1, 2, 3], [1, 2, 4]),
        ([1, 2] * 20, [2, 1] * 20),
        ([2] * 30 + [1], [1] * 31),
    ],
    ids=["subset", "extra class", "swapped", "constant"],
)
def test_read_coco_results_accepts_inaccurate_or_partial_results(builder, expected_ids, predicted_ids):
    assert read_results(builder, [1, 2, 3], expected_ids, predicted_ids)


@pytest.mark.parametrize("seed", range(20))
def test_read_coco_results_accepts_random_classes(builder, seed):
    rng = random.Random(seed)
    assert read_results(builder, [1, 2, 3], rng.choices([1, 2, 3], k=20), rng.choices([1, 2, 3], k=20))


def test_read_coco_results_prefers_category_names_to_offset_ids(builder):
    assert read_results(builder, [1], [1], [0], category_name="class1")[0][0][0] == "class1"


def test_read_coco_results_rejects_normalized_boxes(builder):
    with pytest.raises(RcnnError, match="fractions of the image size"):
        read_results(builder, [1], [1], [1], bbox=[0.1, 0.25, 0.4, 0.5])


def read_rows(builder, *rows, split=None):
    base = {"image_id": 0, "category_id": 7, "bbox": [10, 20, 40, 40], "score": 0.5}
    builder.write("../results.json", json.dumps([base | row for row in rows]))
    dataset = builder.load(require_images=False)
    samples = [sample for sample in dataset.samples if not split or split in sample.splits]
    return read_coco_results(builder.path / "../results.json", dataset, samples)


def test_read_coco_results_matches_by_name_or_id(builder):
    builder.write_coco("labels.json", {"a.jpg": [], "b.jpg": []}, {7: "cat"})
    rows = [{}, {"image_id": "1", "category_id": 91}, {"file_name": "b.jpg", "category_name": "dog"}]
    box = (10, 20, 50, 60)
    assert read_rows(builder, *rows) == {
        0: [("cat", box, 0.5)],
        1: [("category 91", box, 0.5), ("dog", box, 0.5)],
    }


def test_read_coco_results_separates_equal_ids_in_other_splits(builder):
    builder.write_coco("train.json", {"a.jpg": []}, {7: "cat"})
    builder.write_coco("val.json", {"b.jpg": []}, {7: "cat"})
    assert list(read_rows(builder, {"file_name": "a.jpg"}, split="val")) == ["a.jpg"]
    assert list(read_rows(builder, {"file_name": "b.jpg"}, split="val")) == [0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image_id": 5}, "image 5 is not in"),
        ({"score": None}, "not a number"),
        ({"bbox": [9, 9, -1, 1]}, "negative"),
    ],
)
def test_read_coco_results_reports_the_index_of_an_invalid_row(builder, row, cause):
    builder.write_coco("labels.json", {"a.jpg": []}, {7: "cat"})
    with pytest.raises(RcnnError, match=f"detection 1 .*{cause}"):
        read_rows(builder, {}, row)
