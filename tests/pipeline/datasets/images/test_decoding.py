import random
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image
from shared_data import DATA, needs_shared

from rcnn.datasets.images.decoding import convert_array_to_image, get_box_scale, read_image
from rcnn.datasets.images.header import read_header
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.common.settings import WarpSettings
from rcnn.stages.warp import warp_regions

QUADRANTS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
UPRIGHT = QUADRANTS.repeat(16, axis=0).repeat(32, axis=1)
# The stored pixels per EXIF orientation, from the standard's "0th row, 0th column".
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def create_exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def sample_quadrants(pixels):
    height, width = pixels.shape[:2]
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_read_image_applies_every_exif_orientation(tmp_path, suffix, mode):
    expected = sample_quadrants(np.array(Image.fromarray(UPRIGHT).convert(mode).convert("RGB")))
    for orientation, store in STORED.items():
        path = tmp_path / f"{orientation}{suffix}"
        stored = store(UPRIGHT)
        Image.fromarray(stored).convert(mode).save(path, exif=create_exif(orientation), quality=95)
        image = read_image(path)
        assert (image.width, image.height, image.pixels.shape) == (64, 32, (32, 64, 3))
        np.testing.assert_allclose(sample_quadrants(image.pixels), expected, atol=8, err_msg=str(orientation))
        assert read_header(path) == (stored.shape[1], stored.shape[0], orientation)
        if suffix == ".jpg":
            np.testing.assert_allclose(image.pixels, cv2.imread(str(path))[..., ::-1], atol=2)


@pytest.mark.parametrize("tags", [create_exif(0), create_exif(9), b"Exif\0\0not a directory of tags"])
def test_read_image_ignores_an_invalid_orientation(tmp_path, tags):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.jpg", exif=tags)
    assert read_header(tmp_path / "a.jpg") == (64, 32, 1)
    assert read_image(tmp_path / "a.jpg").pixels.shape == (32, 64, 3)


@pytest.mark.parametrize(
    ("name", "mode", "color", "expected"),
    [
        ("gray.png", "L", 90, (90, 90, 90)),
        ("gray.jpg", "L", 90, (90, 90, 90)),
        ("bits.bmp", "1", 1, (255, 255, 255)),
        ("palette.png", "P", (10, 200, 30), (10, 200, 30)),
        ("opaque.png", "RGBA", (10, 200, 30, 255), (10, 200, 30)),
        ("clear.png", "RGBA", (10, 200, 30, 0), (255, 255, 255)),
        ("half.png", "LA", (0, 128), (127, 127, 127)),
        ("cyan.jpg", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("dark.tiff", "CMYK", (0, 0, 0, 255), (0, 0, 0)),
        ("deep.png", "I;16", 100 * 257, (100, 100, 100)),
        ("deep.tif", "I;16B", 100 * 257, (100, 100, 100)),
        ("float.tif", "F", 0.4, (102, 102, 102)),
        ("Größe 猫.WEBP", "RGB", (10, 200, 30), (10, 200, 30)),
        ("UPPER.BMP", "RGB", (10, 200, 30), (10, 200, 30)),
    ],
)
def test_read_image_converts_every_mode_to_8_bit_rgb(tmp_path, name, mode, color, expected):
    Image.new(mode, (8, 6), color).save(tmp_path / name)
    pixels = read_image(tmp_path / name).pixels
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.full((6, 8, 3), expected), atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_scales_16_bit_color(tmp_path, name):
    cv2.imwrite(str(tmp_path / name), UPRIGHT[..., ::-1].astype(np.uint16) * 200)
    assert np.array_equal(read_image(tmp_path / name).pixels, UPRIGHT // 255 * 199)


def test_read_image_makes_a_transparent_palette_color_white(tmp_path):
    Image.new("P", (4, 4), (0, 0, 0)).save(tmp_path / "a.png", transparency=0)
    assert (read_image(tmp_path / "a.png").pixels == 255).all()


def test_read_image_detects_the_format_from_the_content(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.jpg", "PNG")
    assert read_header(tmp_path / "a.jpg") == (64, 32, 1)
    assert np.array_equal(read_image(tmp_path / "a.jpg").pixels, UPRIGHT)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("size", [(1, 1), (30_000, 1), (2, 30_000), (60_001, 67)])
def test_read_image_keeps_extreme_aspect_ratios(tmp_path, size, suffix):
    Image.new("L", size, 90).save(path := tmp_path / f"a{suffix}")
    image = read_image(path)
    rows, columns, _ = image.pixels.shape
    assert (image.width, image.height) == size and abs(image.pixels.astype(int) - 90).max() <= 1
    np.testing.assert_allclose(get_box_scale(*size) * [0, 0, columns, rows], [0, 0, *size], rtol=1e-6)


def test_read_image_downscales_50_megapixels_without_aliasing(tmp_path):
    upright = np.zeros((8661, 5775), np.uint8)
    upright[:3000, ::2] = 255
    upright[6000:8000, 3000:5000] = 255
    Image.fromarray(STORED[6](upright)).save(tmp_path / "a.jpg", exif=create_exif(6))
    image = read_image(tmp_path / "a.jpg")
    assert (image.width, image.height) == (5775, 8661) and image.pixels[..., 0].size <= 4_000_000

    scale = get_box_scale(5775, 8661)
    rows, columns = np.nonzero(image.pixels[..., 0] > 200)
    square = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * scale
    np.testing.assert_allclose(square, [3000, 6000, 5000, 8000], atol=6)
    stripes = warp_regions(image.pixels, np.array([[700, 400, 5000, 2500]]) / scale, WarpSettings())
    assert abs((stripes * IMAGENET_STD + IMAGENET_MEAN) * 255 - 127.5).max() < 8


def test_convert_array_to_image_matches_read_image(tmp_path):
    large = np.random.default_rng(0).integers(0, 256, (2001, 2003), np.uint8)
    Image.fromarray(large).save(tmp_path / "a.bmp")
    image = convert_array_to_image(large)
    assert (image.width, image.height, image.pixels.shape) == (2003, 2001, (1001, 1002, 3))
    assert np.array_equal(image.pixels, read_image(tmp_path / "a.bmp").pixels)
    opaque = np.dstack([UPRIGHT, np.full((32, 64), 255, np.uint8)])
    for array in (UPRIGHT, opaque, UPRIGHT.astype(np.uint16) * 257, np.asfortranarray(UPRIGHT)):
        assert np.array_equal(convert_array_to_image(array).pixels, UPRIGHT)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((4, 4, 3)), "got float64"),
        (np.zeros((3, 8, 8), np.uint8), r"got \(3, 8, 8\)"),
        (np.zeros((0, 4, 3), np.uint8), r"got \(0, 4, 3\)"),
    ],
)
def test_convert_array_to_image_rejects_invalid_arrays(array, cause):
    with pytest.raises(RcnnError, match=cause):
        convert_array_to_image(array)


def test_read_image_reports_the_path_and_cause(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "original.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "original.jpg").read_bytes()[:-500])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "program.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Image.new("F", (4, 4), 300.0).save(tmp_path / "heights.tif")
    causes = {
        "cut.jpg": "corrupt or truncated",
        "empty.jpg": "not a readable JPEG",
        "program.jpg": "not a readable JPEG",
        "absent.jpg": "No such file",
        "heights.tif": "outside 0..1",
    }
    for name, cause in causes.items():
        with pytest.raises(RcnnError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
def test_read_image_rejects_a_corrupt_file_or_matches_its_header(tmp_path, suffix):
    rng = random.Random(0)
    path = tmp_path / f"a{suffix}"
    error_count = 0
    Image.fromarray(UPRIGHT).save(path)
    original = path.read_bytes()
    for _ in range(100):
        content = bytearray(original)
        content[rng.randrange(min(len(original), 200))] ^= 1 << rng.randrange(3)
        path.write_bytes(content[: rng.choice([None, None, rng.randrange(len(original))])])
        try:
            with warnings.catch_warnings(action="ignore"):
                width, height, _ = read_header(path)
                if width * height < 10**6:
                    assert read_image(path).pixels.shape == (height, width, 3)
        except RcnnError as error:
            assert path.name in str(error)
            error_count += 1
    assert error_count


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"comment": "\xff\xc0" * 9}, {"icc_profile": bytes(20_000)}]
)
def test_read_header_parses_jpeg_variants(tmp_path, options):
    Image.new("RGB", (301, 17)).save(tmp_path / "a.jpg", **options)
    assert read_header(tmp_path / "a.jpg") == (301, 17, 1)


@needs_shared
def test_read_header_matches_pillow_on_reference_images():
    paths = [
        path for name in ("raccoon", "coco-small", "yolo-small") for path in (DATA / name).rglob("*.jpg")
    ]
    assert len(paths) > 300
    for path in paths:
        with Image.open(path) as image:
            assert read_header(path) == (*image.size, image.getexif().get(274) or 1)
