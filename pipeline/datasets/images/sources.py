"""The types that the Python API accepts as an image. Each is decoded without being modified or closed."""

import io
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from rcnn.datasets.images.decoding import (
    DecodedImage,
    convert_array_to_image,
    convert_pil_to_image,
    has_image_shape,
    read_image,
)
from rcnn.datasets.images.header import (
    EncodedImage,
    rewind_temporarily,
    translate_pillow_errors,
    validate_image_size,
)
from rcnn.stages.common.errors import RcnnError

type ImageLike = (
    str
    | os.PathLike[str]
    | np.ndarray
    | Image.Image
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | DecodedImage
)

# Several threads may pass the same file or Pillow image, which has one file position.
_file_position_lock = threading.Lock()


def load_image(image: ImageLike, *, default_name: str | None = None) -> DecodedImage:
    """Decode `image` into new memory. Errors give its file name, or else `default_name` or its type."""
    match image:
        case DecodedImage():
            return image
        case str() | os.PathLike():
            return read_image(Path(os.path.expanduser(os.fsdecode(image))))
        case np.ndarray():
            return convert_array_to_image(image, name=default_name or "<array>")
        case Image.Image():
            return _load_pil_image(image, _get_file_name(image, "filename") or default_name or "<PIL image>")
        case bytes() | bytearray() | memoryview():
            return read_image(EncodedImage(bytes(image), default_name or "<bytes>"))
    if hasattr(image, "read"):
        return read_image(_read_file(image, _get_file_name(image, "name") or default_name or "<file>"))
    raise RcnnError(
        f"{default_name or 'image'} must be a path, an RGB numpy array, a PIL image, encoded bytes or a "
        f"binary file, got {type(image).__name__}."
    )


def load_images(images: Iterable[ImageLike]) -> Iterator[DecodedImage]:
    """Return a lazy iterator that decodes each image before it advances `images`."""
    # These are iterable too: by character, byte, line or row.
    is_single_image = isinstance(images, str | bytes | bytearray | memoryview | io.IOBase) or (
        isinstance(images, np.ndarray) and has_image_shape(images)
    )
    if is_single_image or not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
        raise RcnnError(
            f"images must be an iterable of images, got one {type(images).__name__}. "
            "For one image, call detector(image). For a directory, pass sorted(directory.glob('*.jpg'))."
        )
    return (load_image(image, default_name=f"images[{index}]") for index, image in enumerate(images))


def _get_file_name(source: object, attribute: str) -> str:
    name = getattr(source, attribute, "")
    # The name of a pipe is its descriptor.
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def _read_file(file: Any, name: str) -> EncodedImage:
    """Read a seekable file from its start, as Pillow does, and any other from its current position."""
    mode_error = RcnnError(f"{name} is not a binary file. Open it with the mode 'rb'.")
    if isinstance(file, io.TextIOBase):
        raise mode_error
    try:
        if hasattr(file, "seekable") and file.seekable():
            with _file_position_lock, rewind_temporarily(file):
                content = file.read()
        else:
            content = file.read()
    except (UnicodeDecodeError, io.UnsupportedOperation):
        raise mode_error from None
    except (OSError, ValueError) as error:
        raise RcnnError(f"Cannot read the image {name}: {str(error).rstrip('.')}.") from None
    if not isinstance(content, bytes | bytearray | memoryview):
        raise mode_error
    return EncodedImage(bytes(content), name)


def _load_pil_image(image: Any, name: str) -> DecodedImage:
    validate_image_size(*image.size, name=name)
    with translate_pillow_errors(name):
        with _file_position_lock:
            encoded = _read_undecoded_file(image, name)
            if not encoded:
                image.load()
        return read_image(encoded) if encoded else convert_pil_to_image(image, name=name)


def _read_undecoded_file(image: Any, name: str) -> EncodedImage | None:
    """Return the file of an image as `Image.open` gave it, or None if it is loaded or a selected frame.

    Decoding that file gives exactly the pixels of its path: Pillow's `load` drops the lower byte of 16-bit
    color, and cannot be combined with decoding a large JPEG at a reduced scale.
    """
    if not getattr(image, "tile", None):
        return None
    if image.fp is None or getattr(image.fp, "closed", False):
        raise RcnnError(f"{name} was closed before its pixels were loaded. Pass it while it is open.")
    is_supported = image.format in ("JPEG", "MPO", "PNG") or (
        image.format == "TIFF" and not image.is_animated
    )
    # `draft` sets `decoderconfig`.
    if not is_supported or image.tell() or image.decoderconfig:
        return None
    with rewind_temporarily(image.fp) as file:
        return EncodedImage(file.read(), name)
