"""The EXIF signature that distinguishes the images that rcnn draws from input images."""

import os
from pathlib import Path

from rcnn.datasets.images.header import open_image
from rcnn.stages.common.errors import RcnnError

SOFTWARE_SIGNATURE = "rcnn detections"
_SCAN_BYTES = 4096


def is_drawn_image(path: str | Path) -> bool:
    """Return whether the EXIF `Software` tag is `SOFTWARE_SIGNATURE`. False for an unreadable file."""
    try:
        if not _contains_signature(path):
            return False
        from PIL import ExifTags, Image

        with open_image(Path(path)) as image:
            return Image.Image.getexif(image).get(ExifTags.Base.Software) == SOFTWARE_SIGNATURE
    except (OSError, RcnnError):
        return False


def _contains_signature(path: str | Path) -> bool:
    """Search the raw bytes, without Pillow. EXIF precedes the pixels in JPEG and PNG; in WebP it follows."""
    with open(path, "rb", buffering=0) as file:
        content = file.read(_SCAN_BYTES)
        if content.startswith(b"RIFF") and len(content) == _SCAN_BYTES:
            file.seek(-_SCAN_BYTES, os.SEEK_END)
            content = file.read()
    return SOFTWARE_SIGNATURE.encode() in content
