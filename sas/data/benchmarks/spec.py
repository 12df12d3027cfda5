"""The description of a published benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sas.data.classes import DEFAULT_TEMPLATE
from sas.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class BenchmarkSpec:
    """How to recognize, read and verify one benchmark.

    Attributes:
        name: The display name.
        directory_name: The conventional directory name under a data root.
        alternate_directories: Other locations under a data root, as the benchmark's own code expects them.
        marker_pattern: A glob pattern that matches only in this benchmark's directory.
        marker_header: Bytes in the marker file's first line, for a file name that is too common to identify it.
        read: The reader, called with the benchmark's directory and this specification.
        source_url: Where to obtain the benchmark.
        image_directory: The images' directory, relative to the benchmark's.
        template: The prompt template.
        class_count: The published number of classes, if it is fixed.
        split_sizes: The published sizes of the training, validation and test splits, if they are fixed.
    """

    name: str
    directory_name: str
    alternate_directories: tuple[str, ...] = ()
    marker_pattern: str
    marker_header: bytes = b""
    read: Callable[[Path, BenchmarkSpec], Dataset]
    source_url: str
    image_directory: str = "."
    template: str = DEFAULT_TEMPLATE
    class_count: int | None = None
    split_sizes: tuple[int, int, int] | None = None

    def has_marker(self, directory: Path) -> bool:
        """Return whether `directory` contains this benchmark's marker."""
        marker_path = next(directory.glob(self.marker_pattern), None)
        if marker_path and self.marker_header:
            with marker_path.open("rb") as file:
                return self.marker_header in file.readline()
        return marker_path is not None
