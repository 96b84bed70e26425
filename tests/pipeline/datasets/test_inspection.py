"""`rcnn data`."""

import json

import pytest
from experiments import rcnn
from PIL import Image

from rcnn.datasets.summary import format_problems
from rcnn.datasets.types import Problem
from rcnn.datasets.validation import find_small_objects
from rcnn.stages.common.settings import ProposalSettings

CAT = ("cat", 11, 21, 50, 60)


@pytest.fixture
def pets(builder):
    builder.write_images("train/a.jpg")
    builder.write_images("val/b.jpg", size=(90, 70))
    builder.write_voc("train/a.xml", CAT, ("cat", 21, 31, 60, 70), ("dog", 1, 1, 80, 80))
    builder.write_voc("val/b.xml", CAT, ("owl", 1, 1, 30, 30))
    return builder


def inspect_problems(builder, *options):
    return json.loads(rcnn("data", builder.path, "--json", *options).stdout)["problems"]


def test_data_json_lists_every_image_and_box(pets):
    result = rcnn("data", pets.path, "--json")
    document = json.loads(result.stdout)
    assert (document["classes"], document["problems"], result.stderr) == (["cat", "dog", "owl"], [], "")
    assert document["images"][1] == {
        "file": "val/b.jpg",
        "width": 90,
        "height": 70,
        "splits": ["val"],
        "objects": [
            {"label": "cat", "box": [10, 20, 50, 60], "difficult": False, "crowd": False},
            {"label": "owl", "box": [0, 0, 30, 30], "difficult": False, "crowd": False},
        ],
    }


def test_data_text_lists_counts_sizes_and_problem_files(pets):
    pets.write_images(*(f"new{number}.jpg" for number in range(5)))
    lines = [" ".join(line.split()) for line in rcnn("data", pets.path).stdout.splitlines()]
    assert set(lines) >= {
        "Splits train 1, val 1",
        "Sizes min 30, median 40, max 80 px (sqrt of area)",
        "3 2 1 cat",
        "1 1 0 dog (one training example)",
        "1 0 1 owl (no training example)",
        "Image without labels, skipped: 5",
        *(f"new{number}.jpg" for number in range(5)),
    }


def test_data_reports_a_copy_of_a_training_image(pets):
    pets.write_images("val/b.jpg")
    [problem] = inspect_problems(pets)
    assert "identical" in problem["kind"] and (problem["file"], problem["detail"]) == (
        "val/b.jpg",
        "train/a.jpg",
    )


def test_data_reports_undecodable_images(pets, monkeypatch):
    Image.effect_noise((100, 80), 50).save(path := pets.make_path("train/a.jpg"))
    path.write_bytes(path.read_bytes()[:-500])
    Image.new("F", (90, 70), 300.0).save(pets.make_path("val/b.jpg"), "TIFF")
    problems = inspect_problems(pets)
    assert [(problem["kind"], problem["file"]) for problem in problems] == [
        ("Corrupt image", file) for file in ("train/a.jpg", "val/b.jpg")
    ]
    monkeypatch.setattr("rcnn.datasets.inspection.MAX_DECODED_PIXELS", 100)
    assert "--check-all" in rcnn("data", pets.path).stderr
    assert inspect_problems(pets, "--check-all") == problems


def test_find_small_objects_depends_on_proposal_settings(builder):
    builder.write_images("a.jpg", size=(2000, 100))
    # The smallest proposal is 80 x 80 here, and half of that area is 56.6 squared.
    builder.write_voc("a.xml", ("small", 1, 1, 56, 56), ("enough", 1, 1, 57, 57))
    samples = builder.load().samples
    [problem] = find_small_objects(samples, ProposalSettings())
    assert problem.detail == "small, 56x56 px" and "proposals.min_side" in problem.kind
    assert find_small_objects(samples, ProposalSettings(min_side=10)) == []
    assert find_small_objects(samples, ProposalSettings(size=1000)) == []


def test_format_problems_groups_by_kind_and_escapes_control_characters():
    problems = [Problem("Odd", "\x1b[2J.xml", "why"), *(Problem("Lost", name) for name in "abcde")]
    assert format_problems(problems) == [
        "Odd: \\x1b[2J.xml (why)",
        "Lost: a, b, c and 2 more (`rcnn data` lists all)",
    ]
