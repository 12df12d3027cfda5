"""Directory traversal in a deterministic order."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sas.data.images import IMAGE_SUFFIXES
from sas.errors import SasError
from sas.utils.files import is_run_directory

SYSTEM_DIRECTORY_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir"})


class ListedFile(NamedTuple):
    """A file, and the components of its path relative to the directory that is being read."""

    parts: tuple[str, ...]
    path: Path

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_image(self) -> bool:
        return self.suffix in IMAGE_SUFFIXES


def walk_directory(root: Path, skipped_counts: Counter[str] | None = None) -> Iterator[ListedFile]:
    """Yield the files below `root`, depth first in name order, following symbolic links.

    Hidden entries, system directories and run directories are omitted, and counted in `skipped_counts`.
    """
    counts = Counter[str]() if skipped_counts is None else skipped_counts

    def walk(directory: Path, parts: tuple[str, ...], ancestors: frozenset[Path]) -> Iterator[ListedFile]:
        real_path = directory.resolve()
        if real_path in ancestors:  # a symbolic link cycle
            return
        for entry in _scan_directory(directory, counts):
            if entry.is_dir():
                yield from walk(directory / entry.name, (*parts, entry.name), ancestors | {real_path})
            else:
                yield ListedFile((*parts, entry.name), directory / entry.name)

    return walk(root, (), frozenset())


def list_files(directory: Path) -> Iterator[Path]:
    """Yield the paths that `walk_directory` visits."""
    return (file.path for file in walk_directory(directory))


def list_images(directory: Path) -> Iterator[Path]:
    """Yield the paths that `walk_directory` visits and that have an image extension."""
    return (file.path for file in walk_directory(directory) if file.is_image)


def expand_image_directories(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory in `paths` by the images below it. Raise `SasError` if it has none."""
    image_paths: list[Path] = []
    for path in paths:
        expanded_paths = list(list_images(path)) if path.is_dir() else [path]
        if not expanded_paths:
            raise SasError(f"The directory {path} contains no images.")
        image_paths += expanded_paths
    return image_paths


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the immediate subdirectories that `walk_directory` would enter."""
    return [directory / entry.name for entry in _scan_directory(directory, Counter()) if entry.is_dir()]


def get_extension_title(path: Path) -> str:
    """Return the key under which a skipped file is counted."""
    return path.suffix.lower() or "without extension"


def _scan_directory(directory: Path, skipped_counts: Counter[str]) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORY_NAMES:
            skipped_counts["hidden or system directories" if entry.is_dir() else "hidden files"] += 1
        elif entry.is_dir() and is_run_directory(directory / entry.name):  # its pseudo images are not samples
            skipped_counts["run directories"] += 1
        else:
            yield entry
