"""Recognition of the label files that `detect --save-labels` wrote, which are not ground truth."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath

from rcnn.datasets.files import EXPORT_MANIFEST, LabelError, is_file, read_bytes, read_lines
from rcnn.datasets.formats.yolo_config import declares_classes
from rcnn.datasets.paths import fold_case, get_name, get_parent, get_suffix
from rcnn.files import digest_bytes


class PredictionFilter:
    """Removes the files that an export manifest lists: by path or, if they were moved, by name and digest."""

    def __init__(self, manifests: Iterable[str]) -> None:
        # The label files removed so far, each with the images that it was predicted on.
        self.excluded: dict[str, list[str]] = {}
        self._images_by_path: dict[str, list[str]] = {}
        self._images_by_name: dict[str, dict[str, list[str]]] = {}
        self._searched_directories: set[str] = set()
        self._search_directories(map(get_parent, manifests))

    def filter_files(self, files: list[str]) -> list[str]:
        """Return `files` without predictions. Manifests in the files' ancestor directories apply too."""
        self._search_directories(map(get_parent, files))
        exported = {file: images for file in files if (images := self._find_images(file)) is not None}
        remaining = [file for file in files if file not in exported]
        class_lists = list(filter(declares_classes, exported))
        self.excluded |= {file: images for file, images in exported.items() if not declares_classes(file)}
        return [*remaining, *(file for file in class_lists if _is_only_class_list(file, remaining))]

    def find_image_names(self, directories: Iterable[str]) -> set[str]:
        """Return the case-folded names of images with predictions, also by manifests in `directories`."""
        self._search_directories(directories)
        files = {path: images for path, images in self._images_by_path.items() if is_file(path)}
        return {fold_case(get_name(image)) for images in (files | self.excluded).values() for image in images}

    def _find_images(self, file: str) -> list[str] | None:
        if file in self._images_by_path:
            return self._images_by_path[file]
        if images_by_digest := self._images_by_name.get(get_name(file)):
            return images_by_digest.get(digest_bytes(read_bytes(file)))
        return None

    def _search_directories(self, directories: Iterable[str]) -> None:
        for directory in sorted(set(directories)):
            for ancestor in (directory, *map(str, PurePosixPath(directory).parents)):
                if ancestor in self._searched_directories:
                    break
                self._searched_directories.add(ancestor)
                if is_file(manifest := f"{ancestor.rstrip('/')}/{EXPORT_MANIFEST}"):
                    self._read_manifest(manifest)

    def _read_manifest(self, manifest: str) -> None:
        try:
            for row in map(json.loads, filter(None, read_lines(manifest))):
                path = f"{get_parent(manifest)}/{row['file']}"
                images = [str(image) for image in row["photos"]]
                self._images_by_path[path] = images
                if "digest" in row:
                    self._images_by_name.setdefault(get_name(path), {})[row["digest"]] = images
        except (ValueError, KeyError, TypeError, RecursionError):
            raise LabelError(manifest, "it is corrupt; delete it, and the detections that it lists") from None


def _is_only_class_list(class_list: str, files: list[str]) -> bool:
    """Return whether ground truth in `files` depends on the exported `class_list`, having no other."""
    directory = get_parent(class_list) + "/"
    if any(declares_classes(file) and directory.startswith(get_parent(file) + "/") for file in files):
        return False
    return any(file.startswith(directory) and get_suffix(file) == ".txt" for file in files)
