"""High bit depths, multi-page TIFF, and metadata after the pixel data."""

import io
import struct
import warnings
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, TiffImagePlugin

from rcnn.datasets.images.decoding import convert_array_to_image, read_image
from rcnn.datasets.images.header import read_header
from rcnn.stages.common.errors import RcnnError

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)


def expand_bit_depth(pixels, bit_depth):
    """Append random low bits to 8-bit `pixels`."""
    low_bits = np.random.default_rng(1).integers(0, 1 << (bit_depth - 8), pixels.shape, np.uint16)
    return pixels.astype(np.uint16) << (bit_depth - 8) | low_bits


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def write_pages(path, *pages):
    """Each page is `(pixels, tags)`."""
    content = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(content) as writer:
        for pixels, tags in pages:
            Image.fromarray(pixels).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    path.write_bytes(content.getvalue())


def replace_short_tag(path, tag, old_value, new_value):
    old_entry, new_entry = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old_value, new_value))
    prefix, separator, suffix = path.read_bytes().rpartition(old_entry)
    assert separator
    path.write_bytes(prefix + new_entry + suffix)


def insert_trailing_chunk(path, chunk_type, data):
    content = path.read_bytes()
    chunk = (
        struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
    )
    path.write_bytes(content[:-12] + chunk + content[-12:])


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(("pixels", "expected"), [(GRAY, GRAY_AS_RGB), (RGB, RGB)], ids=["gray", "rgb"])
def test_read_image_scales_from_the_sensor_bit_depth(tmp_path, pixels, expected, suffix, bit_depth):
    values = expand_bit_depth(pixels, bit_depth)
    path = tmp_path / f"image{suffix}"
    cv2.imwrite(path, values if values.ndim == 2 else values[..., ::-1])
    assert np.array_equal(read_image(path).pixels, expected)
    assert np.array_equal(convert_array_to_image(values).pixels, expected)
    assert np.array_equal(convert_array_to_image(values.astype(">u2")).pixels, expected)


@pytest.mark.parametrize("opaque_alpha", [4095, 65535])
def test_read_image_ignores_alpha_when_inferring_bit_depth(tmp_path, opaque_alpha):
    values = np.dstack([expand_bit_depth(RGB, 12), np.full(GRAY.shape, opaque_alpha, np.uint16)])
    cv2.imwrite(tmp_path / "image.png", values[..., [2, 1, 0, 3]])
    assert np.array_equal(read_image(tmp_path / "image.png").pixels, RGB)
    assert np.array_equal(convert_array_to_image(values).pixels, RGB)


def test_read_image_does_not_brighten_a_dark_8_bit_image(tmp_path):
    dark = RGB // 20
    cv2.imwrite(tmp_path / "8.png", dark[..., ::-1])
    cv2.imwrite(tmp_path / "16.png", dark[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "8.png").pixels, dark)
    assert np.array_equal(read_image(tmp_path / "16.png").pixels, dark)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_read_image_orients_12_bit_color_once(tmp_path, orientation):
    Image.fromarray(RGB).save(tmp_path / "expected.png", exif=create_exif(orientation))
    expected = read_image(tmp_path / "expected.png").pixels
    png_path, tiff_path = tmp_path / "image.png", tmp_path / "image.tif"
    values = expand_bit_depth(RGB, 12)
    cv2.imwrite(png_path, values[..., ::-1])
    insert_trailing_chunk(png_path, b"eXIf", create_exif(orientation).tobytes()[6:])
    assert np.array_equal(read_image(png_path).pixels, expected)

    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update(
        {256: 40, 257: 24, 258: (16,) * 3, 262: 2, 273: 0, 274: orientation, 277: 3, 279: values.nbytes}
    )
    with tiff_path.open("wb") as file:
        tags.save(file)
        file.write(values.astype("<u2").tobytes())
    assert np.array_equal(read_image(tiff_path).pixels, expected)


@pytest.mark.parametrize(
    "values",
    [GRAY, expand_bit_depth(GRAY, 12), expand_bit_depth(GRAY, 16), GRAY / np.float32(255)],
    ids=["8", "12", "16", "float"],
)
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_read_image_inverts_a_white_is_zero_tiff_once(tmp_path, values, compression):
    Image.fromarray(values).save(path := tmp_path / "image.tif", compression=compression)
    replace_short_tag(path, 262, 1, 0)
    assert np.array_equal(read_image(path).pixels, 255 - GRAY_AS_RGB)


@pytest.mark.parametrize("values", [RGB, expand_bit_depth(RGB, 12)], ids=["8", "12"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_read_image_reads_three_gray_pages_as_rgb(tmp_path, values, orientation):
    write_pages(
        path := tmp_path / "image.tif", *((values[..., band], {274: orientation}) for band in range(3))
    )
    assert read_header(path) == (40, 24, orientation)
    assert np.array_equal(read_image(path).pixels, RGB if orientation == 1 else np.rot90(RGB, -1))


def test_read_image_ignores_thumbnail_and_mask_pages(tmp_path):
    write_pages(path := tmp_path / "image.tif", (RGB, {}), (RGB[::2, ::2], {}), (GRAY > 0, {254: 4}))
    replace_short_tag(path, 262, 1, 4)
    assert read_header(path) == (40, 24, 1)
    assert np.array_equal(read_image(path).pixels, RGB)


@pytest.mark.parametrize("pages", [[GRAY] * 2, [GRAY] * 5, [RGB] * 3, [GRAY, GRAY, RGB], [GRAY[:9], GRAY]])
@pytest.mark.parametrize("read_file", [read_header, read_image])
def test_find_band_pages_rejects_other_multi_page_tiffs(tmp_path, pages, read_file):
    write_pages(path := tmp_path / "image.tif", *((page, {}) for page in pages))
    with pytest.raises(RcnnError, match=f"image.tif is a TIFF with {len(pages)} pages"):
        read_file(path)


@pytest.mark.parametrize(
    ("chunk_type", "data"),
    [
        (b"eXIf", create_exif(6).tobytes()[6:]),
        (b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + create_exif(6).tobytes().hex().encode()),
        (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'),
    ],
    ids=["eXIf", "tEXt", "iTXt"],
)
def test_read_image_applies_png_orientation_after_pixel_data(tmp_path, monkeypatch, chunk_type, data):
    Image.fromarray(np.rot90(RGB)).save(path := tmp_path / "image.png")
    insert_trailing_chunk(path, chunk_type, data)
    image = read_image(path)
    assert (image.width, image.height) == (40, 24)
    assert np.array_equal(image.pixels, RGB)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert read_header(path) == (24, 40, 6)


def test_read_image_restores_the_pillow_pixel_limit(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "image.tif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    warning_filters = list(warnings.filters)
    assert np.array_equal(read_image(tmp_path / "image.tif").pixels, RGB)
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (10, warning_filters)


def test_read_image_reads_bigtiff_pages_as_rgb(tmp_path):
    red, *other_bands = Image.fromarray(RGB).split()
    red.save(tmp_path / "image.tif", big_tiff=True, save_all=True, append_images=other_bands)
    assert np.array_equal(read_image(tmp_path / "image.tif").pixels, RGB)


@pytest.mark.parametrize("quality", [30, 75, 95])
def test_read_image_decodes_a_jpeg_without_end_marker(tmp_path, quality):
    Image.fromarray(RGB).save(path := tmp_path / "image.jpg", quality=quality)
    expected = read_image(path).pixels
    path.write_bytes(path.read_bytes()[:-2])
    assert np.array_equal(read_image(path).pixels, expected)
