"""Opening of image files and reading of their headers. Pillow is imported lazily, to keep startup fast."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import share_context

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"})
MAX_PIXELS = 250_000_000
MAX_SIDE = 200_000

# Some of Pillow's other decoders start programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_WIDTH_TAG = 256
_HEIGHT_TAG = 257
_ORIENTATION_TAG = 274
_SUBFILE_TYPE_TAG = 254
# Width, height, bits per sample, photometric interpretation, orientation and sample format.
_LAYOUT_TAGS = (256, 257, 258, 262, 274, 339)
# The bits of NewSubfileType that mark a page as a reduced copy or a mask of another.
_AUXILIARY_PAGE_BITS = 0b101
_BIGTIFF_VERSION = 43
_JPEG_READ_AHEAD_BYTES = 8
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_PNG_SIGNATURE_LENGTH = 8
_PNG_CRC_LENGTH = 4
_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_JPEG_SCAN_MARKER = 0xFFDA
# APP0, APP2, DQT, DHT, DRI and COM: the segments that cannot contain an orientation.
_JPEG_SKIPPED_MARKERS = (0xFFE0, 0xFFE2, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)


@dataclass(frozen=True, repr=False)
class EncodedImage:
    """The content of an image file in memory. It stands in for a `Path`, with `name` in messages."""

    content: bytes
    name: str

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.content


type ImageFile = Path | EncodedImage


@contextmanager
def open_image(file: ImageFile) -> Iterator["Image"]:
    """Yield the undecoded Pillow image. Failing to open it, or to decode it in the block, is an RcnnError."""
    from PIL import Image

    source = io.BytesIO(file.content) if isinstance(file, EncodedImage) else file
    with translate_pillow_errors(str(file)), Image.open(source, formats=_FORMATS) as image:
        validate_image_size(*image.size, name=str(file))
        if image.format == "JPEG":
            _pad_jpeg_data(image)
        yield image


@contextmanager
def translate_pillow_errors(name: str) -> Iterator[None]:
    """Apply `MAX_PIXELS` as Pillow's limit, and turn its exceptions into RcnnErrors for the image `name`."""
    from PIL import Image

    try:
        with _raise_pillow_pixel_limit():
            yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _create_size_error(name) from None
    except Image.UnidentifiedImageError:
        raise RcnnError(f"{name} is not a readable JPEG, PNG, WebP, TIFF or BMP image. Convert it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, struct.error) as error:
        reason = getattr(error, "strerror", None) or f"it is corrupt or truncated ({error})"
        raise RcnnError(f"Cannot read the image {name}: {reason}.") from None


def validate_image_size(width: int, height: int, *, name: str) -> None:
    """Raise RcnnError if the image `name` is empty, or exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if not width * height:
        raise RcnnError(f"{name} is empty: its size is {width} x {height} pixels.")
    if not _is_within_limits(width, height):
        raise _create_size_error(name)


def get_header(image: Any, name: str) -> tuple[int, int, int]:
    """Return `(stored width, stored height, EXIF orientation)` of an open, undecoded Pillow image."""
    find_band_pages(image, name)  # Rejects an unsupported page layout before any work is done.
    if image.format == "PNG":
        _load_png_metadata(image)
    # For a TIFF, Pillow's size is already the upright one.
    is_tiff = image.format == "TIFF"
    width, height = (image.tag_v2[_WIDTH_TAG], image.tag_v2[_HEIGHT_TAG]) if is_tiff else image.size
    return width, height, get_orientation(image)


def get_orientation(image: "Image") -> int:
    """Return the EXIF orientation, from 1 to 8, in the metadata that Pillow has read."""
    from PIL import Image

    try:
        # The base class reads the header alone; the PNG override decodes the whole image.
        orientation = Image.Image.getexif(image).get(_ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Image viewers also ignore corrupt EXIF data.
    return int(orientation) if orientation in range(1, 9) else 1


def read_header(path: Path) -> tuple[int, int, int]:
    """Return `(stored width, stored height, EXIF orientation)` without decoding the pixels.

    The size is in pixels, before the orientation (1 to 8) is applied. An unreadable file raises `RcnnError`.
    """
    if (size := _read_plain_jpeg_size(path)) and _is_within_limits(*size):
        return *size, 1
    with open_image(path) as image:
        return get_header(image, str(path))


def find_band_pages(image: Any, name: str) -> list[int]:
    """Return the page indices of an open Pillow image: the first page, or a TIFF's three grayscale bands.

    Thumbnails, pyramid levels and masks are ignored. Any other multi-page TIFF is an RcnnError.
    """
    if image.format != "TIFF" or not image.is_animated:
        return [0]
    first_page, *other_pages = _read_page_tags(image.fp)
    pages = {0: first_page}
    for page_index, tags in enumerate(other_pages, start=1):
        is_smaller = all(tags.get(tag, 0) < first_page[tag] for tag in (_WIDTH_TAG, _HEIGHT_TAG))
        if not is_smaller and not tags.get(_SUBFILE_TYPE_TAG, 0) & _AUXILIARY_PAGE_BITS:
            pages[page_index] = tags
    layouts = {tuple(map(tags.get, _LAYOUT_TAGS)) for tags in pages.values()}
    is_gray = image.mode in ("L", "F") or image.mode.startswith("I")
    if len(pages) == 1 or (len(pages) == 3 and len(layouts) == 1 and is_gray):
        return list(pages)
    raise RcnnError(
        f"{name} is a TIFF with {len(pages)} pages. Save each image as a separate file, "
        "or keep three grayscale pages of one size, which are read as red, green and blue."
    )


def _read_page_tags(file: IO[bytes]) -> Iterator[dict[int, Any]]:
    """Yield each page's tags. `Image.seek` fails on a page that Pillow has no mode for, such as a mask."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with rewind_temporarily(file):
        header = file.read(16)
        if _BIGTIFF_VERSION not in header[2:4]:
            header = header[:8]
        offset = ImageFileDirectory_v2(header).next
        visited_offsets = set()
        while offset and offset not in visited_offsets:
            visited_offsets.add(offset)
            tags = ImageFileDirectory_v2(header)
            file.seek(offset)
            tags.load(file)
            yield {tag: tags[tag] for tag in (_SUBFILE_TYPE_TAG, *_LAYOUT_TAGS) if tag in tags}
            offset = tags.next


@contextmanager
def rewind_temporarily(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a seekable `file` at offset 0, and restore its position afterward."""
    position = file.tell()
    file.seek(0)
    try:
        yield file
    finally:
        file.seek(position)


def _pad_jpeg_data(image: Any) -> None:
    """Let a baseline JPEG decode without its end marker: the decoder reads ahead of the last block.

    Pillow's `LOAD_TRUNCATED_IMAGES` is process-wide, and would also accept a file that lacks most pixels.
    """
    file = image.fp
    padding = io.BytesIO(bytes(_JPEG_READ_AHEAD_BYTES))
    image.load_read = lambda byte_count: file.read(byte_count) or padding.read()


def _load_png_metadata(image: Any) -> None:
    """Add the metadata chunks that follow the pixel data to `image.info`, seeking past the pixel data."""
    from PIL.PngImagePlugin import PngStream

    # A corrupt file is reported when its pixels are decoded.
    with rewind_temporarily(image.fp) as file, suppress(OSError, SyntaxError, ValueError, struct.error):
        file.seek(_PNG_SIGNATURE_LENGTH)
        stream = PngStream(file)
        while (chunk := stream.read())[0] != b"IEND":
            chunk_type, _, length = chunk
            if chunk_type in _PNG_METADATA_CHUNKS:
                stream.call(*chunk)
                image.info.update(stream.im_info)
            else:
                file.seek(length, os.SEEK_CUR)
            file.seek(_PNG_CRC_LENGTH, os.SEEK_CUR)


@share_context
@contextmanager
def _raise_pillow_pixel_limit() -> Iterator[None]:
    """Raise Pillow's pixel limit inside the block: its default is below the 200 megapixels of some phones."""
    from PIL import Image

    previous_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = previous_limit and max(previous_limit, MAX_PIXELS)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


def get_error_reason(error: RcnnError, path: Path) -> str:
    """Return the message of an error from `open_image(path)` without the path, for `Problem.detail`."""
    return str(error).removeprefix(f"Cannot read the image {path}: ").replace(str(path), "it").rstrip(".")


def get_upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    """Return `(width, height)` after the EXIF `orientation` is applied to a stored size."""
    return (height, width) if orientation >= 5 else (width, height)


def _is_within_limits(width: int, height: int) -> bool:
    return 0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE


def _create_size_error(name: str) -> RcnnError:
    return RcnnError(
        f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels per side. "
        "Scale it down or cut it into tiles."
    )


def _read_plain_jpeg_size(path: Path) -> tuple[int, int] | None:
    """Return the size of a JPEG without EXIF or XMP, else None. Pillow would double a dataset's load time."""
    with suppress(OSError, struct.error):
        with open(path, "rb", buffering=0) as file:
            prefix = file.read(8192)
        size = None
        offset = 2
        while prefix.startswith(b"\xff\xd8"):
            marker, length = struct.unpack_from(">HH", prefix, offset)
            if marker in _JPEG_FRAME_MARKERS:
                size = struct.unpack_from(">HH", prefix, offset + 5)[::-1]
            elif marker not in _JPEG_SKIPPED_MARKERS:
                return size if marker == _JPEG_SCAN_MARKER else None
            offset += 2 + length
    return None
