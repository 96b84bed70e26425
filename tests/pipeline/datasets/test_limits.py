"""Size limits. Each case runs in a subprocess with limits on memory and CPU time."""

import os
import struct
import subprocess
import sys
import zlib

import pytest

LIMITED_MAIN = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from rcnn.cli.main import main
main()
"""
ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
ENTITY_EXPANSION = f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e10;</annotation>'
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")


def run_with_limits(builder):
    command = [sys.executable, "-c", LIMITED_MAIN, "data", builder.path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in result.stderr and "Warning" not in result.stderr
    return result


def get_error_output(builder):
    result = run_with_limits(builder)
    assert result.returncode == 1
    return result.stderr


@pytest.fixture
def builder(builder):
    builder.write_images("a.jpg")
    return builder


FILES = {
    "entities": ("a.xml", ENTITY_EXPANSION, "DOCTYPE"),
    "entities in UTF-16": ("a.xml", ENTITY_EXPANSION.encode("utf-16"), "DOCTYPE"),
    "external entity": (
        "a.xml",
        '<!DOCTYPE a [<!ENTITY e SYSTEM "a.jpg">]><annotation>&e;</annotation>',
        "DOCTYPE",
    ),
    "external DTD": ("a.xml", '<!DOCTYPE a SYSTEM "a.jpg"><annotation/>', "DOCTYPE"),
    "nested XML": ("a.xml", "<annotation>" + "<a>" * 2_500_000, "500,000 tags"),
    "nested XML within the limit": ("a.xml", "<annotation>" + "<a>" * 499_000, "not valid XML"),
    "nested JSON": ("labels.json", "[" * 1_000_000, "nested too deeply"),
    "nested YAML": ("data.yaml", "names:\n" + "- " * 100_000, "nested too deeply"),
    "aliased names": ("data.yaml", ALIASES + "names: *a12", "`names` must be a list"),
    "aliased paths": ("data.yaml", ALIASES + "names: [cat]\ntrain: *a12", "`train` must be a path"),
    "unterminated cell": ("labels.csv", 'file,class,x1,y1,x2,y2\n"' + "a" * 1_000_000, "is not CSV"),
}


@pytest.mark.parametrize("case", FILES)
def test_data_rejects_files_that_exhaust_resources(builder, case):
    name, content, cause = FILES[case]
    builder.write(name, content)
    message = get_error_output(builder)
    assert name in message and cause in message


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [("a.xml", 8), ("a.txt", 8), ("data.yaml", 1), ("labels.json", 1024), ("labels.csv", 1024)],
)
def test_data_rejects_an_oversized_label_file(builder, name, megabytes):
    builder.write(name, "")
    os.truncate(builder.make_path(name), (megabytes << 20) + 1)
    assert f"{name} (it is over the limit of {megabytes:,} MB" in get_error_output(builder)


@pytest.mark.parametrize("name", ["labels.json", "labels.csv"])
def test_data_reports_a_label_file_that_exceeds_memory(builder, name):
    builder.write(name, "")
    os.truncate(builder.make_path(name), 900 << 20)
    assert "does not fit into memory" in get_error_output(builder)


def make_png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_data_rejects_oversized_images_by_header(builder):
    jpeg = builder.make_path("a.jpg").read_bytes()
    builder.write("a.jpg", jpeg.replace(struct.pack(">HH", 80, 100), struct.pack(">HH", 16_000, 16_000)))
    builder.write("b.png", make_png_header(100_000, 100_000))
    builder.write("c.png", make_png_header(200_001, 1))
    for stem in "abc":
        builder.write_voc(f"{stem}.xml", ("cat", 1, 1, 9, 9))
    assert (
        get_error_output(builder).count("over the limit of 250 megapixels, or 200,000 pixels per side") == 3
    )


def test_load_dataset_accepts_200_megapixels_and_5000_boxes(builder):
    builder.write("a.jpg", make_png_header(16_320, 12_240))
    builder.write_voc("a.xml", *(("cat", 1, 1, 9, 9 + index) for index in range(5000)))
    [sample] = builder.load().samples
    assert (sample.width, len(sample.objects)) == (16_320, 5000)


def test_data_parses_an_aliased_class_name_once(builder):
    builder.write("data.yaml", f"long: &n {'ab ' * 50_000}\nnames: [cat, {'*n,' * 5000}]")
    builder.write("a.txt", "0 0.5 0.5 0.5 0.5")
    assert run_with_limits(builder).returncode == 0


def test_load_dataset_runs_no_code_from_yaml(builder):
    marker = builder.make_path("ran")
    builder.write("data.yaml", f"names: [cat]\ndownload: !!python/object/apply:os.mkdir ['{marker}']")
    builder.write("a.txt", "0 0.5 0.5 0.5 0.5")
    assert builder.load().classes == ("cat",) and not marker.exists()


def test_data_skips_named_pipes(builder):
    builder.write_voc("a.xml", ("cat", 1, 1, 50, 50))
    os.mkfifo(builder.make_path("b.xml"))
    assert run_with_limits(builder).returncode == 0
