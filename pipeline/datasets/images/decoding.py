"""Decoding of any supported image to upright 8-bit RGB with at most about `MAX_WORKING_PIXELS` pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from rcnn.datasets.images.header import (
    ImageFile,
    find_band_pages,
    get_header,
    get_orientation,
    get_upright_size,
    open_image,
)
from rcnn.stages.common.errors import RcnnError

MAX_WORKING_PIXELS = 4_000_000

# Cameras store these in 16-bit files, usually without declaring which.
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_WHITE_IS_ZERO = 0
# The upper byte of the largest 14-bit value.
_MAX_14_BIT_UPPER_BYTE = 63


@dataclass(frozen=True)
class DecodedImage:
    """An upright image. `width` and `height` are its original size in pixels.

    `pixels` is `(H, W, 3)` uint8 RGB. It covers the whole image, downscaled by a power of two if it is large.
    `name` identifies the image in error messages.
    """

    pixels: np.ndarray
    width: int
    height: int
    name: str = "<image>"


def get_box_scale(width: int, height: int) -> np.ndarray:
    """Return the `(4,)` float32 factors that map a box in `DecodedImage.pixels` to this original size."""
    columns, rows = _get_working_size(width, height)
    return np.array([width / columns, height / rows] * 2, np.float32)


def read_image(file: ImageFile) -> DecodedImage:
    """Decode an image file and apply its EXIF orientation. An unreadable file raises `RcnnError`."""
    with open_image(file) as stored:
        width, height, orientation = get_header(stored, str(file))
        size = get_upright_size(width, height, orientation)
        factor = _get_downscale_factor(*size)
        # A JPEG is decoded directly at 1/2, 1/4 or 1/8 scale, which is faster.
        stored.draft(None, (max(stored.width // factor, 1), max(stored.height // factor, 1)))
        if stored.format == "TIFF":  # Pillow orients a TIFF while decoding it.
            orientation = 1
        return _create_decoded_image(_decode_pixels(stored, file), size, orientation, str(file))


def convert_pil_to_image(image: Image.Image, *, name: str) -> DecodedImage:
    """Convert a loaded Pillow image of any mode, and apply the EXIF orientation that it still has."""
    orientation = get_orientation(image)
    size = get_upright_size(*image.size, orientation)
    # A copy, because Pillow's `convert` writes the transparency into its input's palette.
    pixels = _scale_bands(image, np.asarray(image), name) if _is_high_depth_gray(image) else image.copy()
    return _create_decoded_image(pixels, size, orientation, name)


def convert_array_to_image(array: np.ndarray, *, name: str = "<array>") -> DecodedImage:
    """Convert uint8 or uint16 values of shape `(H, W)` or `(H, W, C)`, with C = 1, 3 (RGB) or 4 (RGBA)."""
    if not has_image_shape(array) or array.size == 0:
        raise RcnnError(f"{name} must have the shape (H, W) or (H, W, 1, 3 or 4), got {array.shape}.")
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise RcnnError(
            f"{name} must have the dtype uint8 or uint16, got {array.dtype}. "
            "Scale it to 0..255 and call .astype('uint8')."
        )
    array = _scale_to_uint8(array, name)
    image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    return _create_decoded_image(image, image.size, 1, name)


def has_image_shape(array: np.ndarray) -> bool:
    """Return whether the shape is `(H, W)`, or `(H, W, C)` with C = 1, 3 or 4."""
    return array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,), (4,))


def _create_decoded_image(
    image: Image.Image, upright_size: tuple[int, int], orientation: int, name: str
) -> DecodedImage:
    """Convert an 8-bit image to RGB, downscale it and apply `orientation`. Every input type ends here."""
    # Swapping the sides is its own inverse, so this is the size before `orientation` is applied.
    stored_size = get_upright_size(*upright_size, orientation)
    image = _resize_image(_convert_to_rgb(image), _get_working_size(*stored_size))
    if orientation != 1:
        image = _apply_orientation(image, orientation)
    return DecodedImage(np.array(image), *upright_size, name)


def _get_downscale_factor(width: int, height: int) -> int:
    """Return the smallest power of two that, dividing both sides, gives at most `MAX_WORKING_PIXELS`."""
    factor = 1
    while width * height > MAX_WORKING_PIXELS * factor**2:
        factor *= 2
    return factor


def _get_working_size(width: int, height: int) -> tuple[int, int]:
    """Return the downscaled `(width, height)`, rounded up as a JPEG decoder does."""
    factor = _get_downscale_factor(width, height)
    return -(-width // factor), -(-height // factor)


def _resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    # Without its metadata: `exif_transpose` serializes all EXIF tags again, which fails on malformed ones.
    image = image.copy()
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _decode_pixels(image: Image.Image, file: ImageFile) -> Image.Image:
    """Return an image with 8 bits per channel, from a file that is open and not yet decoded."""
    band_pages = find_band_pages(image, str(file))
    if _is_high_depth_gray(image) or len(band_pages) > 1:
        return _scale_bands(image, _decode_bands(image, band_pages), str(file))
    if _is_16_bit_color(image) and np.asarray(image)[..., :3].max() <= _MAX_14_BIT_UPPER_BYTE:
        return _decode_16_bit_color(image, file)
    return image


def _is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _decode_bands(image: Image.Image, band_pages: list[int]) -> np.ndarray:
    """Decode one page as `(H, W)` gray values, or three as `(H, W, 3)` RGB."""
    bands = []
    for page_index in band_pages:
        image.seek(page_index)
        bands.append(np.asarray(image))
    return np.dstack(bands) if len(bands) > 1 else bands[0]


def _scale_bands(image: Image.Image, values: np.ndarray, name: str) -> Image.Image:
    """Scale the `values` of `image` to 8 bits. Pillow's conversion would clip them at 255."""
    tags = getattr(image, "tag_v2", {})
    bit_depth = 12 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else None
    # Pillow inverts only pages of up to 8 bits.
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO and image.mode != "L"
    pixels = _scale_to_uint8(values, name, bit_depth=bit_depth)
    return Image.fromarray(255 - pixels if is_inverted else pixels)


def _is_16_bit_color(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2[ExifTags.Base.BitsPerSample]
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_color(image: Image.Image, file: ImageFile) -> Image.Image:
    """Decode with OpenCV: Pillow keeps only the upper byte, which holds 4 bits of a 12-bit value."""
    import cv2

    upper_bytes = np.asarray(image)
    values = cv2.imdecode(np.frombuffer(file.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is not None and values.ndim == 3:
        values = np.dstack([values[..., 2::-1], values[..., 3 : upper_bytes.shape[2]]])
        # OpenCV misreads some TIFF layouts without an error.
        if np.array_equal(values >> 8, upper_bytes):
            return Image.fromarray(_scale_to_uint8(values, str(file)))
    raise RcnnError(f"Cannot decode the 16-bit channel layout of {file}. Save it as a PNG file.")


def _scale_to_uint8(values: np.ndarray, source_name: str, *, bit_depth: int | None = None) -> np.ndarray:
    """Scale `(H, W)` or `(H, W, C)` values to uint8. A fourth channel is alpha.

    Floats must be in [0, 1]. Integers are scaled from `bit_depth` bits, which is inferred by default.
    `source_name` identifies the image in the error for values out of range.
    """
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    upper_bound = 1 if is_float else 65535
    if not 0 <= values.min() <= values.max() <= upper_bound:
        raise RcnnError(f"{source_name} has values outside 0..{upper_bound}. Convert it to 8 or 16 bits.")
    if is_float:
        return np.rint(values * 255).astype(np.uint8)
    if values.shape[2:] == (4,):
        # An opaque alpha channel may be 65535 whatever the bit depth of the color channels.
        alpha = _scale_to_uint8(values[..., 3], source_name, bit_depth=_infer_bit_depth(values))
        return np.dstack([_scale_to_uint8(values[..., :3], source_name), alpha])
    return (values >> ((bit_depth or _infer_bit_depth(values)) - 8)).astype(np.uint8)


def _infer_bit_depth(values: np.ndarray) -> int:
    """Return the smallest of `_SENSOR_BIT_DEPTHS` that holds all `values`."""
    used_bit_count = int(values.max()).bit_length()
    bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if depth >= used_bit_count)
    # Converting an 8-bit image to 16 bits multiplies by 257, so such values are full-range even when dark.
    return bit_depth if bit_depth < 16 and (values % 257).any() else 16
