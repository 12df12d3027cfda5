"""A run's `pseudo/` directory: the images that its shield was fitted on, and the origin of each."""

import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from sas.backbones.preprocessing import Preprocessing
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.images import View, encode_image
from sas.pseudo.types import PseudoCategories
from sas.utils.files import FORMAT_VERSION, hash_file, hash_json, read_versioned_json, write_atomically, write_json

MAX_IMAGE_SIDE = 512
JPEG_QUALITY = 95
CHECKSUM_LENGTH = 16
MAX_SLUG_LENGTH = 40


class PseudoImageDirectory:
    """Reads and writes `index.json` and the images that it lists. Other files in the directory are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index_path = path / "index.json"

    def write(
        self,
        pseudo_categories: PseudoCategories,
        classes: LabelSpace,
        attributes: Attributes,
        preprocessing: Preprocessing,
        fingerprint: str,
    ) -> None:
        """Replace the index and its images.

        Args:
            pseudo_categories: The pseudo images and swaps to store.
            classes: The training classes.
            attributes: The attributes of each training class.
            preprocessing: Resizes the original of each swap to the geometry of the swap.
            fingerprint: The fingerprint of the run's dependencies.
        """
        for path in self.find_corrupt_images():
            path.unlink(missing_ok=True)
        image_records: dict[str, list[dict[str, Any]]] = {
            attribute: [
                {"file": self._save_image(_get_slug(attribute), image.view), **image.origin} for image in images
            ]
            for attribute, images in pseudo_categories.images.items()
        }
        swap_records: list[dict[str, Any]] = [
            {
                "file": self._save_image("swaps", swap.view),
                "photo": self._save_image("swaps", swap.shot.view, preprocessing.load_resized_image),
                "class": classes[swap.shot.label].id,
                "context": swap.background.origin,
            }
            for swap in pseudo_categories.swaps
        ]
        class_records = [
            {
                "id": class_info.id,
                "name": class_info.name,
                "scr": attributes[class_info.id].scr,
                "spurious": attributes[class_info.id].spurious_texts,
                "shielded_from": pseudo_categories.attributes_by_label.get(label, []),
                "reason": pseudo_categories.reasons.get(label),
            }
            for label, class_info in enumerate(classes)
        ]
        index = {
            "format": FORMAT_VERSION,
            "fingerprint": fingerprint,
            "classes": class_records,
            "attributes": image_records,
            "swaps": swap_records,
        }
        file_names = _list_file_names(index)
        index["checksums"] = {name: hash_file(self.path / name)[:CHECKSUM_LENGTH] for name in file_names}
        obsolete_names = set(_list_file_names(self.read_index())).difference(file_names)
        write_json(self.index_path, index)
        for path in filter(self._contains_path, (self.path / name for name in obsolete_names)):
            path.unlink(missing_ok=True)
            if path.parent.is_dir() and not any(path.parent.iterdir()):
                path.parent.rmdir()

    def read_index(self) -> dict[str, Any]:
        """Return the content of index.json, which is empty if the pseudo stage has not run."""
        return read_versioned_json(self.index_path) or {}

    def read_images(self) -> dict[str, list[View]]:
        """Return the pseudo images, by attribute."""
        return {
            attribute: [View(self.path / record["file"]) for record in records]
            for attribute, records in self.read_index().get("attributes", {}).items()
        }

    def read_swaps(self) -> list[tuple[View, View, str]]:
        """Return the original image, the swapped image and the class id of each swap."""
        return [
            (View(self.path / record["photo"]), View(self.path / record["file"]), record["class"])
            for record in self.read_index().get("swaps", [])
        ]

    def is_complete(self, fingerprint: str) -> bool:
        """Return whether the images are intact, and were written by the run with `fingerprint`."""
        index = self.read_index()
        return bool(index) and index.get("fingerprint", fingerprint) == fingerprint and not self.find_corrupt_images()

    def find_corrupt_images(self) -> list[Path]:
        """Return the listed images that are missing or differ from their checksum. The first release wrote none."""
        index = self.read_index()
        checksums = {self.path / name: index.get("checksums", {}).get(name, "") for name in _list_file_names(index)}
        return [
            path
            for path, checksum in checksums.items()
            if not (path.is_file() and hash_file(path).startswith(checksum)) and self._contains_path(path)
        ]

    def _contains_path(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.path.resolve())

    def _save_image(self, subdirectory: str, view: View, load_image: Callable[[View], Image.Image] = View.load) -> str:
        """Save `view` as a JPEG file unless that exists, and return the file's relative path."""
        file_name = f"{subdirectory}/{view.fingerprint[:12]}.jpg"
        if not (self.path / file_name).is_file():
            image = load_image(view)
            image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
            write_atomically(self.path / file_name, encode_image(image, "JPEG", quality=JPEG_QUALITY))
        return file_name


def _get_slug(attribute: str) -> str:
    """Return a directory name that is safe on every file system and unique to `attribute`."""
    words = re.sub(r"[^a-z0-9]+", "-", attribute.lower()).strip("-")[:MAX_SLUG_LENGTH]
    return f"{words}-{hash_json(attribute)[:4]}".lstrip("-")


def _list_file_names(index: dict[str, Any]) -> list[str]:
    swap_records = index.get("swaps", [])
    records = chain(*index.get("attributes", {}).values(), swap_records)
    return [record["file"] for record in records] + [record["photo"] for record in swap_records]
