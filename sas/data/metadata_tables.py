"""Directories whose labels are in tables: Hugging Face's imagefolder layout, or one table per split."""

from collections.abc import Sequence
from pathlib import Path

from sas.config import DataConfig
from sas.data.columns import MissingColumnError
from sas.data.dataset import Dataset, LoadingReport, Split
from sas.data.listing import ListedFile, get_extension_title
from sas.data.split_names import match_split_names
from sas.data.table_files import TABLE_SUFFIXES, read_table
from sas.data.tables import TableSource, get_required_columns, read_tables
from sas.errors import format_truncated_list


def read_metadata_tables(
    root: Path, files: Sequence[ListedFile], config: DataConfig, report: LoadingReport
) -> Dataset | None:
    """Read `metadata.*`, `SPLIT/metadata.*` or `SPLIT.*`. Return None if no such table has paths and labels.

    Args:
        root: The dataset's directory.
        files: Every file below `root`, from `walk_directory`.
        config: The `data.*` settings. If they name a column, a table that lacks it is an error.
        report: Receives the description, the warnings and the files that no table lists.
    """
    split_name_by_path = _find_tables(files, config)
    table_sources = []
    errors = {}
    for path, split_name in split_name_by_path.items():
        try:
            table_sources.append(TableSource(read_table(path, get_required_columns(config)), split_name))
        except MissingColumnError as error:
            errors[path] = error
    if not table_sources:
        if errors and (config.has_table_settings or not _has_class_directories(files, config)):
            raise next(iter(errors.values()))
        return None
    for path, missing_column_error in errors.items():
        split_name = split_name_by_path[path] or ""
        split = match_split_names(filter(None, split_name_by_path.values()), config.splits).get(split_name, Split.TRAIN)
        if split is Split.TRAIN or "label" not in missing_column_error.roles:
            raise missing_column_error
        report.warnings.append(f"The images of {path.relative_to(root)} are unused, because it has no label column.")

    table_names = [table.path.relative_to(root).as_posix() for table, _ in table_sources]
    report.description = f"images with labels in {format_truncated_list(table_names)}"
    dataset = read_tables(root.name, root, table_sources, config, report)
    used_paths = {sample.path for samples in dataset.splits.values() for sample in samples}
    used_paths.update(table.path for table, _ in table_sources)
    unused_files = [file for file in files if file.path not in used_paths]
    report.skipped_counts.update(get_extension_title(file.path) for file in unused_files)
    if image_names := ["/".join(file.parts) for file in unused_files if file.is_image]:
        report.warnings.append(
            f"{len(image_names)} images are unused, because no table gives them a label: "
            f"{format_truncated_list(image_names, 3)}."
        )
    return dataset


def _find_tables(files: Sequence[ListedFile], config: DataConfig) -> dict[Path, str | None]:
    """Return the label tables, each with the name of its split."""
    tables = [file for file in files if file.suffix in TABLE_SUFFIXES]
    metadata_tables = [file for file in tables if file.path.stem.lower() == "metadata"]
    if not metadata_tables:
        root_tables = [file.path for file in tables if len(file.parts) == 1]
        split_by_stem = match_split_names((path.stem for path in root_tables), config.splits)
        return {path: path.stem for path in root_tables if path.stem in split_by_stem}
    split_by_name = match_split_names({part for file in metadata_tables for part in file.parts[:-1]}, config.splits)
    split_name_by_path: dict[Path, str | None] = {}
    for file in metadata_tables:
        split_name = next((part for part in file.parts[:-1] if part in split_by_name), None)
        # Beside split directories, another directory is an unknown split, and must not default to training.
        split_name_by_path[file.path] = split_name or (file.parts[0] if split_by_name else None)
    return split_name_by_path


def _has_class_directories(files: Sequence[ListedFile], config: DataConfig) -> bool:
    """Return whether the images are in at least two directories that are not named after splits."""
    names = {file.parts[-2] for file in files if file.is_image and len(file.parts) > 1}
    return len(names - match_split_names(names, config.splits).keys()) > 1
