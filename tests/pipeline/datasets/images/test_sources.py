"""Every type of image gives the same pixels."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, ImageSequence

from rcnn import RcnnError
from rcnn.datasets.images.sources import load_image

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def save_rotated(path, pixels=RGB):
    """Store `pixels` rotated, with the EXIF orientation that makes them upright."""
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif, lossless=True)


def assert_encoded_types_give(path, expected):
    content = Path(path).read_bytes()
    with open(path, "rb") as file, Image.open(path) as image:
        unseekable = SimpleNamespace(read=io.BytesIO(content).read)
        for source in (
            path,
            Path(path),
            content,
            bytearray(content),
            memoryview(content),
            file,
            unseekable,
            image,
        ):
            np.testing.assert_array_equal(load_image(source).pixels, expected, err_msg=str(type(source)))


@pytest.mark.parametrize("path", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_orientation_is_applied_exactly_once(path):
    save_rotated(path)
    with Image.open(path) as image:
        transposed = ImageOps.exif_transpose(image)
        expected = np.array(transposed) if path == "a.jpg" else RGB
        for source in image, image.convert("RGB"), transposed, pickle.loads(pickle.dumps(image)):
            decoded = load_image(source)
            assert (decoded.width, decoded.height) == (40, 24)
            np.testing.assert_array_equal(decoded.pixels, expected)
    assert_encoded_types_give(path, expected)


def test_12_bit_color_keeps_its_lower_byte():
    cv2.imwrite("a.png", RGB[..., ::-1].astype(np.uint16) << 4)
    assert_encoded_types_give("a.png", RGB)


def test_large_jpeg_is_downscaled_identically():
    save_rotated("a.jpg", cv2.resize(RGB, (2101, 2001)))
    expected = load_image("a.jpg").pixels
    with Image.open("a.jpg") as image:
        np.testing.assert_array_equal(load_image(image).pixels, expected)
        loaded = load_image(image.copy())
    assert (loaded.width, loaded.height, loaded.pixels.shape) == (2101, 2001, (1001, 1051, 3))
    assert np.abs(loaded.pixels.astype(int) - expected).mean() < 2


def test_tiff_pages_are_bands_of_a_file_and_frames_of_a_pil_image():
    red, *other_bands = Image.fromarray(RGB).split()
    red.save("a.tif", save_all=True, append_images=other_bands)
    np.testing.assert_array_equal(load_image(Path("a.tif").read_bytes()).pixels, RGB)
    with Image.open("a.tif") as image:
        frames = [load_image(frame).pixels[..., 0] for frame in ImageSequence.Iterator(image)]
    np.testing.assert_array_equal(np.dstack(frames), RGB)


@pytest.mark.parametrize(
    ("mode", "color", "expected"),
    [
        ("1", 1, (255, 255, 255)),
        ("P", (10, 200, 30), (10, 200, 30)),
        ("RGBA", (10, 200, 30, 0), (255, 255, 255)),
        ("LA", (0, 128), (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("HSV", (0, 255, 255), (255, 0, 0)),
        ("I;16", 100 * 257, (100, 100, 100)),
        ("I", 100 * 257, (100, 100, 100)),
        ("F", 0.4, (102, 102, 102)),
    ],
)
def test_pil_mode_is_converted_to_8_bit_rgb(mode, color, expected):
    pixels = load_image(Image.new(mode, (8, 6), color)).pixels
    np.testing.assert_array_equal(pixels, np.full((6, 8, 3), expected, np.uint8), strict=True)


def test_pil_image_is_not_modified():
    save_rotated("a.jpg")
    with Image.open("a.jpg") as image, Image.open("a.jpg") as expected:
        load_image(image)
        assert image == expected
        load_image(image)
        assert image == expected
        assert image.getexif()[274] == 6
    palette_image = Image.new("P", (4, 4), (1, 2, 3))
    palette_image.info["transparency"] = 0
    assert (load_image(palette_image).pixels == 255).all()
    assert palette_image.getpalette("RGBA") == [1, 2, 3, 255]


def test_seekable_file_is_read_from_its_start_and_keeps_its_position():
    file = io.BytesIO()
    Image.fromarray(RGB).save(file, "PNG")
    position = file.tell()
    np.testing.assert_array_equal(load_image(file).pixels, RGB)
    assert file.tell() == position


@pytest.mark.parametrize("path", ["a.png", "a.bmp"])
def test_threads_can_share_an_unloaded_pil_image(path):
    Image.fromarray(RGB).save(path)
    with Image.open(path) as image, ThreadPoolExecutor(4) as executor:
        assert all(np.array_equal(decoded.pixels, RGB) for decoded in executor.map(load_image, [image] * 16))


def test_invalid_source_is_named_with_the_cause():
    Image.fromarray(RGB).save("a.png")
    content = Path("a.png").read_bytes()
    with open("a.png", "rb") as closed_file, Image.open("a.png") as closed_image:
        pass
    closed_in_memory = Image.new("RGB", (4, 4))
    closed_in_memory.close()
    with open("a.png") as text_file, open("b.png", "wb") as output_file:
        for source, message in [
            (b"", "<bytes> is not a readable JPEG"),
            (content[:-500], "<bytes>: it is corrupt or truncated"),
            (Image.open(io.BytesIO(content[:-500])), "<PIL image>: it is corrupt or truncated"),
            (text_file, "a.png is not a binary file. Open it with the mode 'rb'"),
            (output_file, "b.png is not a binary file"),
            (SimpleNamespace(read=lambda: "text"), "<file> is not a binary file"),
            (closed_file, "a.png: .*closed file"),
            (closed_image, "a.png was closed before"),
            (closed_in_memory, "<PIL image>.*closed image"),
            (Image.new("RGB", (0, 4)), "<PIL image> is empty"),
            (Image.new("F", (4, 4), 300.0), "<PIL image> has values outside 0..1"),
            ([[1]], "must be a path, .* got list"),
        ]:
            with pytest.raises(RcnnError, match=message):
                load_image(source)


def test_size_limit_applies_to_encoded_and_pil_images():
    image = Image.new("1", (200_001, 1))
    image.save(file := io.BytesIO(), "PNG")
    for source in image, file, file.getvalue():
        with pytest.raises(RcnnError, match="over the limit"):
            load_image(source)
