"""Resolution of a table's path cells to image files."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from sas.data.dataset import Split
from sas.data.images import IMAGE_SUFFIXES
from sas.data.listing import list_subdirectories
from sas.data.split_names import parse_split_name
from sas.errors import SasError, format_truncated_list

PROBED_CELL_COUNT = 20


class ImagePathResolver:
    """Finds files whose names differ from a cell in case, in Unicode normalization, or by an image extension.

    Each directory is listed once, so the time is linear in the number of cells and files.
    """

    def __init__(self) -> None:
        self._listings: dict[Path, set[str]] = {}
        self._folded_listings: dict[Path, dict[str, list[str]]] = {}
        self._directories: dict[tuple[Path, str], Path] = {}

    def resolve_path(self, directory: Path, cell: str) -> Path:
        """Return the file that `cell` denotes in `directory`. The path of a missing file is returned as written."""
        parent_text, separator, name = cell.replace("\\", "/").rpartition("/")
        key = (directory, parent_text + separator)
        if key not in self._directories:
            parent = directory
            for part in Path(key[1]).parts:
                parent /= self._match_name(parent, part)
            self._directories[key] = parent
        parent = self._directories[key]
        return parent / self._match_name(parent, name)

    def find_image_directory(self, table_directory: Path, cells: Sequence[str], split: Split) -> Path:
        """Return the directory to which the path `cells` of one split are relative.

        That is `table_directory` if it has any of the first files. Otherwise it is the one directory that has them
        among the parent and the subdirectories, two levels deep.
        """

        def has_files(directory: Path) -> bool:
            return any(self.resolve_path(directory, cell).is_file() for cell in cells[:PROBED_CELL_COUNT])

        if has_files(table_directory):
            return table_directory
        subdirectories = _list_readable_subdirectories(table_directory)
        nested_directories = [nested for path in subdirectories for nested in _list_readable_subdirectories(path)]
        candidates = list(filter(has_files, subdirectories)) or list(filter(has_files, nested_directories))
        if not candidates:
            return table_directory.parent if has_files(table_directory.parent) else table_directory
        split_candidates = [
            path for path in candidates if split in map(parse_split_name, path.relative_to(table_directory).parts)
        ]
        candidates = split_candidates or candidates
        if len(candidates) > 1:
            names = format_truncated_list([path.relative_to(table_directory).as_posix() for path in candidates])
            raise SasError(
                f"The files of the table in {table_directory}, such as {cells[0]}, are not beside it, and several "
                f"directories have some of them: {names}. Set data.image_directory, or add directories to the paths."
            )
        return candidates[0]

    def _match_name(self, directory: Path, name: str) -> str:
        if directory not in self._listings:
            try:
                self._listings[directory] = set(os.listdir(directory))  # noqa: PTH208 (no Path object per entry)
            except OSError, ValueError:
                self._listings[directory] = set()
        if name in self._listings[directory]:
            return name
        if directory not in self._folded_listings:
            self._folded_listings[directory] = _index_folded_names(self._listings[directory])
        matches = self._folded_listings[directory].get(_fold_name(name), [name])
        if len(matches) > 1:
            raise SasError(
                f"'{name}' matches several files in {directory}: {format_truncated_list(sorted(matches))}. "
                "Write the exact file name, with its extension, in the table."
            )
        return matches[0]


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_folded_names(names: set[str]) -> dict[str, list[str]]:
    """Index each name by its folded form, and each image also by its folded stem."""
    names_by_key: dict[str, list[str]] = {}
    for name in names:
        key = _fold_name(name)
        names_by_key.setdefault(key, []).append(name)
        stem, dot, extension = key.rpartition(".")
        if dot + extension in IMAGE_SUFFIXES:
            names_by_key.setdefault(stem, []).append(name)
    return names_by_key


def _list_readable_subdirectories(directory: Path) -> list[Path]:
    return list_subdirectories(directory) if os.access(directory, os.R_OK | os.X_OK) else []
