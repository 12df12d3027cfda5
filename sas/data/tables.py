"""Datasets that are one or more tables of image paths and labels."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sas.config import DataConfig
from sas.data.class_names import build_named_classes, is_identifier
from sas.data.columns import NO_COLUMN, RequiredColumns, match_columns
from sas.data.dataset import Dataset, LoadingReport, Sample, Split
from sas.data.image_paths import ImagePathResolver
from sas.data.split_names import SPLITS_HINT, describe_split_names, match_split_names
from sas.data.table_files import Table
from sas.data.table_splits import decode_split_column, find_split_column, find_split_directories
from sas.errors import SasError, format_truncated_list

# The group column of a table whose label column is `y`, as in SubpopBench and Waterbirds.
BENCHMARK_GROUP_COLUMNS = ("a", "place")


class TableSource(NamedTuple):
    """A table, and the split name of its file or directory if it has one."""

    table: Table
    split_name: str | None = None


class _Record(NamedTuple):
    """The annotations of one image."""

    split: Split
    class_id: str
    group: str | None
    subject: str | None


class _Row(NamedTuple):
    record: _Record
    table: Table
    row_index: int


@dataclass
class _TableReader:
    """Accumulates the rows of several tables, by image path."""

    config: DataConfig
    report: LoadingReport
    rows: dict[Path, _Row] = field(default_factory=dict)
    name_by_id: dict[str, str] = field(default_factory=dict)
    resolver: ImagePathResolver = field(default_factory=ImagePathResolver)

    def add_table(self, table: Table, table_split: Split | None) -> None:
        """Add the labeled rows. `table_split` is the split that the table's own name denotes, if any."""
        columns = _find_columns(table, self.config)
        path_column = columns["path"]
        optional_cells = [table.columns[columns[role]] if role in columns else None for role in ("group", "subject")]
        description = ", ".join(f"{role} = '{column}'" for role, column in columns.items())
        if unused_columns := [name for name in table.columns if name not in columns.values()]:
            description += f"; unused: {format_truncated_list(unused_columns, 10)}"
        self.report.add_detail(f"Columns: {description}")
        row_indices = []
        for split, indices in self._group_rows_by_split(table, columns, table_split):
            directory = self._get_image_directory(
                table, [table.columns[path_column][index] for index in indices], split
            )
            row_indices += [(index, split, directory) for index in indices]
        for index, split, directory in sorted(row_indices, key=lambda entry: entry[0]):
            image_path = self.resolver.resolve_path(directory, table.get_required_cell(path_column, index))
            class_id = unicodedata.normalize("NFC", table.get_required_cell(columns["label"], index))
            group, subject = ((cells[index] or None) if cells else None for cells in optional_cells)
            self._add_row(image_path, _Row(_Record(split, class_id, group, subject), table, index))
            if "name" in columns:
                self._add_class_name(class_id, table, columns["name"], index)

    def _group_rows_by_split(
        self, table: Table, columns: dict[str, str], table_split: Split | None
    ) -> Iterator[tuple[Split, list[int]]]:
        """Yield the row indices of each split, except for unused splits and held-out splits without any label."""
        split_cells: Sequence[str] = []
        if "split" in columns:
            split_cells = table.columns[columns["split"]]
            split_by_cell = decode_split_column(table, columns["split"], self.config.splits)
            self.report.split_source = f"the column '{columns['split']}' ({describe_split_names(split_by_cell)})"
        elif table_split is None and self.config.split_column != NO_COLUMN:
            split_cells, split_by_cell = find_split_directories(
                table, columns["path"], columns["label"], self.config.splits
            )
            if split_cells:
                self.report.split_source = f"the paths' directories {describe_split_names(split_by_cell)}"
        indices_by_split: dict[Split | None, list[int]] = {}
        for index in range(len(table.line_numbers)):
            split = split_by_cell[split_cells[index]] if split_cells else table_split or Split.TRAIN
            indices_by_split.setdefault(split, []).append(index)
        labels = table.columns[columns["label"]]
        for split, indices in indices_by_split.items():
            if split is Split.TRAIN or (split and any(labels[index] for index in indices)):
                yield split, indices
            else:
                reason = f"they are {split} rows without labels" if split else "data.splits.unused lists their split"
                self.report.warnings.append(f"{len(indices)} rows of {table.path.name} are unused, because {reason}.")

    def _get_image_directory(self, table: Table, cells: Sequence[str], split: Split) -> Path:
        directory = self.config.image_directory or self.resolver.find_image_directory(table.path.parent, cells, split)
        if directory != table.path.parent:
            self.report.add_detail(f"Image directory: {directory}")
        return directory

    def _add_row(self, image_path: Path, row: _Row) -> None:
        first_row = self.rows.setdefault(image_path, row)
        if first_row.record != row.record:
            fields = [name for name in _Record._fields if getattr(first_row.record, name) != getattr(row.record, name)]
            raise SasError(
                f"{row.table.describe_row(row.row_index)} lists {image_path.name} with another "
                f"{fields[0].removesuffix('_id')} than line {first_row.table.line_numbers[first_row.row_index]} of "
                f"{first_row.table.path.name}. Keep one row per image."
            )
        if first_row is not row:
            self.report.skipped_counts["repeated rows"] += 1

    def _add_class_name(self, class_id: str, table: Table, column: str, index: int) -> None:
        name = table.get_required_cell(column, index)
        if self.name_by_id.setdefault(class_id, name) != name:
            raise SasError(
                f"{table.describe_row(index)} names the label {class_id} '{name}', but an earlier row names it "
                f"'{self.name_by_id[class_id]}'. Use one name per label, or set data.name_column=none."
            )


def get_required_columns(config: DataConfig) -> RequiredColumns:
    """Return the columns that a dataset's table must have."""
    return {"path": config.path_column, "label": config.label_column}


def read_tables(
    name: str, source: Path, table_sources: Sequence[TableSource], config: DataConfig, report: LoadingReport
) -> Dataset:
    """Build a dataset from the rows of all tables. Class ids are the label cells, in sorted order.

    Args:
        name: The dataset's name.
        source: The path that the user gave.
        table_sources: The tables, each with its split name or None.
        config: The `data.*` settings, with resolved paths.
        report: Receives the columns' roles, the source of the splits and the warnings.
    """
    split_names = [split_name for _, split_name in table_sources if split_name]
    split_by_name = match_split_names(split_names, config.splits)
    if unknown_names := [split_name for split_name in split_names if split_name not in split_by_name]:
        raise SasError(
            f"{source} has the splits {format_truncated_list(unknown_names)}. Assign each with {SPLITS_HINT}."
        )
    if split_by_name:
        report.split_source = f"the dataset's splits {describe_split_names(split_by_name)}"
    reader = _TableReader(config, report)
    for table, split_name in table_sources:
        if split_name is None:
            reader.add_table(table, None)
        elif split := split_by_name[split_name]:
            reader.add_table(table, split)

    class_ids = sorted({row.record.class_id for row in reader.rows.values()})
    label_by_id = {class_id: label for label, class_id in enumerate(class_ids)}
    samples = (
        (
            record.split,
            Sample(path, label_by_id[record.class_id], record.group, subject=record.subject, row_index=index),
        )
        for index, (path, (record, _, _)) in enumerate(reader.rows.items())
    )
    return Dataset.from_samples(name, source, build_named_classes(class_ids, reader.name_by_id), samples, report)


def _find_columns(table: Table, config: DataConfig) -> dict[str, str]:
    """Return the column of each role that the table has."""
    label_column = table.get_required_column("label", config.label_column)
    columns = {
        "path": table.get_required_column("path", config.path_column),
        "label": label_column,
        "name": _find_name_column(table, label_column, config),
        "group": table.find_column("group", config.group_column),
        "subject": table.find_column("subject", config.subject_column),
    }
    if label_column == "y" and not (columns["group"] or config.group_column):
        columns["group"] = next((name for name in BENCHMARK_GROUP_COLUMNS if name in table.columns), None)
    columns["split"] = find_split_column(table, config, columns.values())
    return {role: column for role, column in columns.items() if column}


def _find_name_column(table: Table, label_column: str, config: DataConfig) -> str | None:
    """Return the configured name column, or a usual one that maps identifier labels one-to-one to names."""
    if config.name_column:
        return table.find_column("name", config.name_column)
    labels = set(table.columns[label_column]) - {""}
    if not all(map(is_identifier, labels)):
        return None
    for column in match_columns(table.columns, "name"):
        pairs = {pair for pair in zip(table.columns[label_column], table.columns[column], strict=True) if pair[0]}
        if column != label_column and len(pairs) == len(labels) == len({name for _, name in pairs if name}):
            return column
    return None
