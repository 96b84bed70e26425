"""Fixtures that write datasets file by file, and serve VOC archives on the loopback interface.

PYTEST_DONT_REWRITE: this module is both imported and loaded as a plugin.
"""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcnn.datasets.loader import load_dataset
from rcnn.reporting.drawing import save_image
from rcnn.stages.common.errors import RcnnError


class DatasetBuilder:
    """Writes a dataset file by file, and loads it. Images are 100 x 80 by default."""

    def __init__(self, path):
        self.path = path

    def make_path(self, name):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_images(self, *names, size=(100, 80), orientation=None):
        exif = Image.Exif()
        exif[274] = orientation or 1
        for name in names:
            Image.new("L", size, 90).save(self.make_path(name), **({"exif": exif} if orientation else {}))

    def write_drawn_image(self, name):
        """Write an image as `rcnn detect -o` does, with more bytes than the signature scan reads."""
        save_image(self.make_path(name), np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))

    def write(self, name, content):
        self.make_path(name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def write_voc(self, name, *objects, head=""):
        """An object is its XML, or (name, xmin, ymin, xmax, ymax)."""
        template = (
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
            "</bndbox></object>"
        )
        body = [item if isinstance(item, str) else template.format(*item) for item in objects]
        self.write(name, "\n".join(["<annotation>", head, *body, "</annotation>"]))

    def write_coco(self, name, rows_by_image, categories=None, size=(100, 80), **overrides):
        """Each row is (category id, x, y, width, height). Image ids are 0-based."""
        images = [
            {"id": image_id, "file_name": file, "width": size[0], "height": size[1]}
            for image_id, file in enumerate(rows_by_image)
        ]
        rows = [(image_id, row) for image_id, rows in enumerate(rows_by_image.values()) for row in rows]
        document = {
            "images": images,
            "annotations": [
                {"id": annotation_id, "image_id": image_id, "category_id": row[0], "bbox": row[1:]}
                for annotation_id, (image_id, row) in enumerate(rows)
            ],
            "categories": [{"id": key, "name": value} for key, value in (categories or {1: "cat"}).items()],
        }
        self.write(name, json.dumps(document | overrides, indent=1, ensure_ascii=False))

    def load(self, name="", **options):
        return load_dataset(self.path / name, **options)

    def load_boxes(self, name=""):
        return {
            sample.name: [(item.label, *(round(value, 2) for value in item.box)) for item in sample.objects]
            for sample in self.load(name).samples
        }

    def load_splits(self, name=""):
        return {sample.name: " ".join(sample.splits) for sample in self.load(name).samples}

    def load_problems(self, name=""):
        return [(problem.kind, problem.file) for problem in self.load(name).problems]

    def load_error(self, name=""):
        with pytest.raises(RcnnError) as error_info:
            self.load(name)
        return str(error_info.value)


@pytest.fixture
def builder(tmp_path):
    """The nesting keeps the search for neighboring images inside `tmp_path`."""
    path = Path(tmp_path, "home", "work", "my set")
    path.mkdir(parents=True)
    return DatasetBuilder(path)


@pytest.fixture
def write_format(builder):
    """Return a function that labels a 100 x 80 image with a cat at (10, 20, 50, 60), in a given format."""

    def write_labels(format, image_name, directory=".", repeat_count=1):
        stem = f"{directory}/{Path(image_name).stem}"
        if format == "voc":
            builder.write_voc(f"{stem}.xml", *[("cat", 11, 21, 50, 60)] * repeat_count)
        elif format == "coco":
            builder.write_coco(f"{directory}/labels.json", {image_name: [(1, 10, 20, 40, 40)] * repeat_count})
        elif format == "yolo":
            builder.write(f"{directory}/classes.txt", "cat")
            builder.write(f"{stem}.txt", "0 0.3 0.5 0.4 0.5\n" * repeat_count)
        else:
            rows = f"{image_name},cat,10,20,50,60\n" * repeat_count
            builder.write(f"{directory}/boxes.csv", f"filename,class,x1,y1,x2,y2\n{rows}")

    return write_labels


ARCHIVES = {"2007": ("VOC2007", "train"), "2007-test": ("VOC2007", "test"), "2012": ("VOC2012", "train")}


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.do_HEAD()
        self.server.send_enabled.wait()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


def serve(server, monkeypatch, key, directory):
    """Serve `directory` as the archive that torchvision knows by `key`."""
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.add(directory, f"VOCdevkit/{ARCHIVES[key][0]}")
    server.files[f"/{key}"] = content.getvalue()
    monkeypatch.setitem(DATASET_YEAR_DICT[key], "url", f"http://127.0.0.1:{server.server_port}/{key}")
    monkeypatch.setitem(DATASET_YEAR_DICT[key], "md5", hashlib.md5(content.getvalue()).hexdigest())


@pytest.fixture
def server(builder, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler)
    server.files = {}
    server.fetched = []
    server.send_enabled = threading.Event()
    server.send_enabled.set()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for key, (_, split) in ARCHIVES.items():
        builder.write_images(f"{key}/JPEGImages/{split}.jpg")
        builder.write_voc(f"{key}/Annotations/{split}.xml", ("cat", 11, 21, 50, 60))
        builder.write(f"{key}/ImageSets/Main/{split}.txt", split)
        serve(server, monkeypatch, key, builder.path / key)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.send_enabled.set()
    server.shutdown()
    server.server_close()
