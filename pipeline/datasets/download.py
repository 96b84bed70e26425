"""Download of the official PASCAL VOC datasets, with torchvision's URLs and checksums."""

import shutil
import tempfile
from http.client import HTTPException
from pathlib import Path

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import apply_download_timeout

# Per dataset: the directory that it extracts to, and torchvision's keys for its archives.
DATASETS = {"voc2007": ("VOC2007", ("2007", "2007-test")), "voc2012": ("VOC2012", ("2012",))}


def download_dataset(name: str, directory: Path) -> tuple[Path, bool]:
    """Download the dataset `name`, a key of `DATASETS`, and extract it atomically to `directory/VOCdevkit`.

    Return the dataset's directory, and False if that existed already.
    """
    year_directory, keys = DATASETS[name]
    destination = directory / "VOCdevkit" / year_directory
    if destination.exists():  # It is never replaced, because its labels may have been edited.
        return destination, False
    from torchvision.datasets.utils import extract_archive

    archives = [_download_archive(key, directory) for key in keys]
    destination.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=directory) as temporary:
        for archive in archives:
            extract_archive(archive, temporary)
        Path(temporary, "VOCdevkit", year_directory).rename(destination)
    return destination, True


def _download_archive(key: str, directory: Path) -> Path:
    from torchvision.datasets.utils import check_integrity, download_url
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    source = DATASET_YEAR_DICT[key]
    archive = directory / source["filename"]
    if archive.exists():
        if not check_integrity(archive, source["md5"]):
            raise RcnnError(f"{archive} does not have the official checksum. Remove it, and run this again.")
        return archive
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".downloading-", dir=directory) as temporary:
        try:
            with apply_download_timeout():
                download_url(source["url"], temporary, archive.name, source["md5"])
        except (OSError, HTTPException, RuntimeError) as error:
            reason = "it does not have the official checksum" if isinstance(error, RuntimeError) else error
            raise RcnnError(
                f"Could not download {source['url']}: {reason}. Try again, or download it from a mirror "
                f"(MD5 {source['md5']}), save it as {archive} and run this again."
            ) from None
        shutil.move(Path(temporary, archive.name), archive)
    return archive
