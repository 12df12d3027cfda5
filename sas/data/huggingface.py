"""Hugging Face datasets: hub names, Parquet and WebDataset shards, and `save_to_disk` directories.

The `datasets` library reads them. Their embedded images are written, unchanged, to the cache, because every later
stage identifies an image by its file.
"""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sas.cache import get_cache_directory
from sas.config import DataConfig
from sas.data.columns import match_columns
from sas.data.dataset import Dataset, LoadingReport
from sas.data.listing import ListedFile, get_extension_title
from sas.data.split_names import find_split_keywords
from sas.data.table_files import Table
from sas.data.tables import TableSource, read_tables
from sas.errors import SasError, format_truncated_list, get_error_summary
from sas.utils.files import hash_json, write_atomically
from sas.utils.progress import track_progress

BUILDER_BY_SUFFIX = {".parquet": "parquet", ".tar": "webdataset"}
EXTRACTED_PATH_COLUMN = "extracted image"
EXTRACTION_BATCH_SIZE = 64

# `hf:owner/name@revision` or `hf://datasets/owner/name`, also after it was joined to a directory as a relative path.
_HUB_NAME_PATTERN = re.compile(r"(?:^|/)hf:(?:/datasets/)?([\w.-]+(?:/[\w.-]+)?)(?:@(.+))?$")

SplitDatasets = dict[str | None, Any]  # `datasets.Dataset` by split name; None for unsplit data


def is_hub_name(path: Path) -> bool:
    """Return whether `path` names a dataset on the Hugging Face Hub."""
    return bool(_HUB_NAME_PATTERN.search(path.as_posix())) and not path.exists()


def read_hub_dataset(path: Path, config: DataConfig, report: LoadingReport) -> Dataset:
    """Download and read the dataset that `path` names, for which `is_hub_name` is true."""
    match = _HUB_NAME_PATTERN.search(path.as_posix())
    assert match
    repository, revision = match.groups()
    with _use_datasets_library(repository) as datasets:
        split_datasets = datasets.load_dataset(repository, config.subset, revision=revision)
    report.description = f"the Hugging Face dataset {repository}"
    return _convert_datasets(repository.rpartition("/")[2], path, split_datasets, config, report)


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `directory` was written by `save_to_disk`."""
    return (directory / "dataset_dict.json").is_file() or all(
        (directory / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def read_saved_dataset(directory: Path, config: DataConfig, report: LoadingReport) -> Dataset:
    """Read a directory for which `is_saved_dataset` is true."""
    with _use_datasets_library(directory) as datasets:
        loaded = datasets.load_from_disk(str(directory))
    report.description = "a saved Hugging Face dataset"
    return _convert_datasets(
        directory.name, directory, loaded if isinstance(loaded, dict) else {None: loaded}, config, report
    )


def is_shard(path: Path) -> bool:
    """Return whether `path` is a tar file, or a Parquet file that contains images instead of their paths."""
    if path.suffix.lower() != ".parquet":
        return path.suffix.lower() == ".tar"
    from pyarrow import ArrowException, parquet

    try:
        return any("binary" in str(field.type) for field in parquet.read_schema(path))
    except ArrowException as error:
        raise SasError(f"{path} is not a valid Parquet file ({get_error_summary(error)}). Write it again.") from error


def read_shards(source: Path, files: Sequence[ListedFile], config: DataConfig, report: LoadingReport) -> Dataset:
    """Read the shards among `files`, the content of `source`. A shard's directory or file name gives its split."""
    shards = [file for file in files if file.suffix in BUILDER_BY_SUFFIX]
    report.skipped_counts.update(
        get_extension_title(file.path) for file in files if file.suffix not in BUILDER_BY_SUFFIX
    )
    shards_by_split: dict[str | None, list[Path]] = {}
    for shard in shards:
        shards_by_split.setdefault(_get_split_name(shard), []).append(shard.path)
    if source.is_file() or not any(find_split_keywords(name or "") for name in shards_by_split):
        shards_by_split = {None: [shard.path for shard in shards]}
    split_datasets = {}
    for split_name, paths in shards_by_split.items():
        if len(locations := sorted({f"{path.parent}/*{path.suffix}" for path in paths})) > 1:
            raise SasError(
                f"{source} has several sets of shards for one split: {format_truncated_list(locations)}. "
                "Give the directory of one."
            )
        builder_name = BUILDER_BY_SUFFIX[paths[0].suffix.lower()]
        with _use_datasets_library(source) as datasets:
            patterns = [glob.escape(str(path)) for path in paths]
            split_datasets[split_name] = datasets.load_dataset(builder_name, data_files=patterns, split="train")
    report.description = f"{len(shards)} {builder_name} shards"
    return _convert_datasets(source.name if source.is_dir() else source.stem, source, split_datasets, config, report)


def _get_split_name(shard: ListedFile) -> str:
    """Return the innermost path component that has a split keyword, without its shard number; else the file's stem."""
    names = [re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", shard.path.stem), *reversed(shard.parts[:-1])]
    return next((name for name in names if find_split_keywords(name)), names[0] or shard.path.parent.name)


@contextmanager
def _use_datasets_library(source: object) -> Iterator[Any]:
    """Yield the `datasets` module, and convert its errors."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # reading local files must not contact the hub
    try:
        yield datasets
    except Exception as error:  # the library wraps the errors of many readers in unrelated types
        reason = get_error_summary(error.__cause__ or error)
        raise SasError(
            f"Cannot read {source} as a Hugging Face dataset: {reason}. For a hub dataset, check its name, "
            "data.subset and your login. Extract an archive that is not a WebDataset shard."
        ) from error


def _convert_datasets(
    name: str, source: Path, split_datasets: SplitDatasets, config: DataConfig, report: LoadingReport
) -> Dataset:
    """Extract the images of each split, and read the other columns as tables."""
    arrow_paths = [Path(file["filename"]) for dataset in split_datasets.values() for file in dataset.cache_files]
    key = hash_json([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in arrow_paths])
    image_root = get_cache_directory().absolute() / "datasets" / key[:32]
    table_sources = []
    for split_name, dataset in split_datasets.items():
        if split_name not in config.splits.unused:
            table = _extract_table(dataset, source, image_root / (split_name or "images"), config, report)
            table_sources.append(TableSource(table, split_name))
    table_config = config.model_copy(update={"path_column": EXTRACTED_PATH_COLUMN, "image_directory": image_root})
    return replace(read_tables(name, source, table_sources, table_config, report), image_root=image_root)


def _extract_table(dataset: Any, source: Path, directory: Path, config: DataConfig, report: LoadingReport) -> Table:
    """Return the annotations of one split, with class labels as names and the paths of the extracted images."""
    from datasets import ClassLabel, Image

    image_column = _find_image_column(dataset.features, source, config)
    report.add_detail(f"Images: the column '{image_column}'")
    paths = _extract_images(dataset.select_columns(image_column), source, directory)
    annotations = dataset.remove_columns([image_column]).flatten() if len(dataset.features) > 1 else None
    columns: dict[str, Sequence[object]] = {EXTRACTED_PATH_COLUMN: paths}
    for column, feature in annotations.features.items() if annotations else ():
        if isinstance(feature, Image) or column in ("__key__", "__url__"):
            continue
        values = annotations.data.column(column).to_pylist()  # type: ignore[union-attr]
        if isinstance(feature, ClassLabel):
            # A repeated name gets its index as a prefix, which keeps the ids distinct and is dropped from the prompt.
            counts = Counter(feature.names)
            ids = [name if counts[name] == 1 else f"{index}.{name}" for index, name in enumerate(feature.names)]
            values = [None if value is None or value < 0 else ids[value] for value in values]
        columns[column] = values
    return Table.from_values(source, columns, range(1, len(paths) + 1))


def _find_image_column(features: Any, source: Path, config: DataConfig) -> str:
    from datasets import Image

    columns = [name for name, feature in features.items() if isinstance(feature, Image)]
    if not columns:  # a Parquet file that was written without the library's metadata
        columns = [name for name, feature in features.items() if "binary" in str(feature)]
    if config.path_column or len(columns) > 1:
        matches = match_columns([name.lower() for name in columns], "path", config.path_column)
        columns = [name for name in columns if name.lower() in matches]
    if len(columns) != 1:
        raise SasError(
            f"{source} must have one image column. Its columns are: {format_truncated_list(list(features), 30)}. "
            "Select one with data.path_column=NAME."
        )
    return columns[0]


def _extract_images(dataset: Any, source: Path, directory: Path) -> list[str]:
    """Write the images of a one-column dataset that `directory` lacks. Return their paths relative to its parent."""
    paths = [directory / f"{index}.image" for index in range(len(dataset))]
    directory.mkdir(parents=True, exist_ok=True)
    with track_progress("Extracting images", len(paths)) as advance:
        for start in range(0, len(paths), EXTRACTION_BATCH_SIZE):
            batch_paths = paths[start : start + EXTRACTION_BATCH_SIZE]
            values = dataset.data.column(0).slice(start, len(batch_paths))
            for index, (path, value) in enumerate(zip(batch_paths, values, strict=True), start):
                if path.is_file():
                    path.touch()  # cache eviction spares recently used files
                else:
                    write_atomically(path, _get_image_bytes(value.as_py(), source, index))
            advance(len(batch_paths))
    return [f"{directory.name}/{path.name}" for path in paths]


def _get_image_bytes(value: bytes | dict[str, Any] | None, source: Path, index: int) -> bytes:
    """Return the content of an image cell, which holds bytes, a path, or both."""
    from datasets.utils.file_utils import xopen

    if isinstance(value, dict) and not value.get("bytes") and value.get("path"):
        with xopen(value["path"], "rb") as file:  # the path may point into an archive
            return file.read()
    content = value.get("bytes") if isinstance(value, dict) else value
    if not content:
        raise SasError(f"Row {index + 1} of {source} has no image. Remove it, or store every image in one column.")
    return content
