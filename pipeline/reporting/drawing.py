"""Saving drawings, and choosing their paths."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from rcnn.datasets.images.signature import SOFTWARE_SIGNATURE, is_drawn_image
from rcnn.datasets.paths import get_output_names
from rcnn.files import validate_writable, write_atomic
from rcnn.stages.common.errors import RcnnError

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}


def save_image(path: Path, pixels: np.ndarray) -> None:
    """Write uint8 `(H, W, 3)` RGB pixels, with the EXIF signature that marks rcnn's drawings."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SOFTWARE_SIGNATURE
    buffer = io.BytesIO()
    try:
        Image.fromarray(pixels).save(buffer, _FORMATS[path.suffix.lower()], exif=exif, quality=92)
    except (ValueError, OSError) as error:
        raise RcnnError(f"Cannot save {path} in that format ({error}). Name a .png file.") from None
    write_atomic(path, buffer.getvalue())


def get_output_paths(
    image_paths: Sequence[Path], output: Path, input_paths: Sequence[Path] = ()
) -> list[Path]:
    """Return the path of each image's drawing: the file `output`, or one in that directory.

    The layout below the directories among `input_paths` is kept. Only an earlier drawing may be replaced.
    """
    if output.is_dir() or not output.suffix:
        names = get_output_names(image_paths, input_paths)
        paths = [
            output / (name if Path(name).suffix.lower() in _FORMATS else f"{name}.png") for name in names
        ]
        if len(set(paths)) < len(paths):
            raise RcnnError(f"Two images would both be drawn to {max(paths, key=paths.count)}. Rename one.")
    elif output.suffix.lower() not in _FORMATS:
        raise RcnnError(f"-o {output}: name a directory, or a file that ends in {', '.join(_FORMATS)}.")
    elif len(image_paths) > 1:
        raise RcnnError(
            f"-o {output} is one file, but there are {len(image_paths)} images. Name a directory."
        )
    else:
        paths = [output]
    input_ids = {_get_file_id(path) for path in image_paths if path.exists()}
    for path in paths:
        validate_writable(path)
        if path.exists() and _get_file_id(path) in input_ids:
            raise RcnnError(f"{path} is an input image, and is never overwritten. Give another -o.")
        if path.exists() and path.stat().st_size and not is_drawn_image(path):
            raise RcnnError(f"{path} exists and is not an image that rcnn drew. Give another -o.")
    return paths


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
