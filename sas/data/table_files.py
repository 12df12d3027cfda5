"""Reading CSV, TSV, xlsx, Parquet and JSON Lines files into columns of text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from zipfile import BadZipFile

from sas.data.columns import NO_COLUMN, MissingColumnError, RequiredColumns, find_missing_roles, match_columns
from sas.data.images import IMAGE_SUFFIXES
from sas.errors import SasError, format_truncated_list, get_error_summary

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".ndjson"})
MAX_TABLE_BYTES = 1_000_000_000
MAX_HEADER_LINE_NUMBER = 20
DELIMITERS = ",;\t|"
LIST_SEPARATOR = "|"  # joins the items of a list-valued cell

_IMAGE_SUFFIX_PATTERN = re.compile("|".join(rf"{re.escape(suffix)}\b" for suffix in IMAGE_SUFFIXES), re.IGNORECASE)

NumberedRow = tuple[int, Sequence[str]]


@dataclass(frozen=True)
class Table:
    """Stripped text cells by lowercase column name, and each row's line number in `path`."""

    path: Path
    columns: dict[str, list[str]]
    line_numbers: Sequence[int]

    @classmethod
    def from_values(cls, path: Path, columns: Mapping[str, Iterable[object]], line_numbers: Sequence[int]) -> Table:
        """Build a table from typed columns. Numbers, lists and missing values are converted to text."""
        header = [name.strip().lower() for name in columns]
        _check_unique_columns(path, header)
        cells = [list(map(format_cell, values)) for values in columns.values()]
        return cls(path, dict(zip(header, cells, strict=True)), line_numbers)

    def describe_row(self, index: int) -> str:
        """Return the location of a row, for the start of an error message."""
        return f"Line {self.line_numbers[index]} of {self.path}"

    def find_column(self, role: str, configured_column: str | None = None) -> str | None:
        """Return the column of a role in `COLUMN_NAMES`, or None. Raise if it is ambiguous or misconfigured."""
        columns = match_columns(self.columns, role, configured_column)
        if len(columns) > 1:
            raise SasError(
                f"{self.path} has several possible {role} columns: {format_truncated_list(columns)}. "
                f"Remove all but one, or for DATA set data.{role}_column=NAME."
            )
        if not columns and configured_column not in (None, NO_COLUMN):
            raise MissingColumnError(self.path, self.columns, {role: configured_column})
        return columns[0] if columns else None

    def get_required_column(self, role: str, configured_column: str | None = None) -> str:
        """Return the result of `find_column`, or raise `MissingColumnError`."""
        if column := self.find_column(role, configured_column):
            return column
        raise MissingColumnError(self.path, self.columns, {role: configured_column})

    def get_required_cell(self, column: str, index: int) -> str:
        """Return a cell that must be a nonempty single line."""
        cell = self.columns[column][index]
        if not cell:
            raise SasError(f"{self.describe_row(index)} has no {column}. Fill it in, or remove the line.")
        if "\n" in cell:
            raise SasError(
                f"{self.describe_row(index)} has a line break in its {column}. Remove it, or close the quote."
            )
        return cell


def read_table(path: Path, required: RequiredColumns) -> Table:
    """Read a table in the format of its extension, or else as delimited text.

    In delimited text and xlsx, the header is the first line that has the `required` columns.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise SasError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 10**9} GB for a table.")
    match path.suffix.lower():
        case ".xlsx":
            table = _read_xlsx(path, required)
        case ".parquet":
            table = _read_parquet(path)
        case ".jsonl" | ".ndjson":
            table = _read_json_lines(path)
        case _:
            table = _read_delimited(path, required)
    if missing_roles := find_missing_roles(table.columns, required):
        raise MissingColumnError(path, table.columns, missing_roles)
    return table


def read_text(path: Path) -> str:
    """Read a UTF-8 file that may start with a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SasError(
            f"Line {line_number} of {path} is not UTF-8 text. Save the file as UTF-8 ('CSV UTF-8' in a spreadsheet)."
        ) from error


def format_cell(value: object) -> str:
    """Convert a typed value to text. An integer stored as a float, as in a column with missing values, loses `.0`."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(format_cell, value))
    return str(value).strip()


def _read_delimited(path: Path, required: RequiredColumns) -> Table:
    lines = io.StringIO(read_text(path)).readlines()
    # Each line is parsed alone, so that a stray quote in a title cannot hide the header.
    candidates = [
        (
            index,
            delimiter,
            next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)),
        )
        for index, line in enumerate(lines[:MAX_HEADER_LINE_NUMBER])
        for delimiter in DELIMITERS
    ]
    header_index, delimiter, header = candidates[_find_header(path, [cells for *_, cells in candidates], required)]
    return _build_table(path, header, _parse_records(path, lines, header_index + 1, delimiter, len(header)))


def _parse_records(
    path: Path, lines: list[str], start: int, delimiter: str, column_count: int
) -> Iterator[NumberedRow]:
    """Yield the records of `lines[start:]`. Raise at a quote that is not closed within its own record."""
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
    record_start = start
    try:
        for cells in reader:
            record_stop = start + reader.line_num
            if record_stop - record_start > 1 or record_stop == len(lines):
                _check_quotes(lines[record_start:record_stop], delimiter, column_count)
            yield record_start + 1, cells
            record_start = record_stop
    except csv.Error as error:
        raise SasError(
            f'Line {record_start + 1} of {path} opens a quote (") that is not closed in that row ({error}). '
            "Close or remove the quote."
        ) from error


def _check_quotes(record_lines: list[str], delimiter: str, column_count: int) -> None:
    """Raise `csv.Error` if a record ends inside quotes, or if its quoted text contains other rows."""
    # Strict parsing rejects the harmless spaces after a closing quote, so they are removed first.
    stripped_lines = (re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in record_lines)
    if len(record_lines) > 1 or record_lines[0].count('"') % 2:
        next(csv.reader(stripped_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    if len(record_lines) > 1 and all(
        line.count(delimiter) >= column_count - 1 for line in record_lines if line.strip()
    ):
        has_image_names = sum(bool(_IMAGE_SUFFIX_PATTERN.search(line)) for line in record_lines) > 1
        if has_image_names or column_count > 2:
            raise csv.Error(f"the next {len(record_lines) - 1} lines would become part of one cell")


def _read_xlsx(path: Path, required: RequiredColumns) -> Table:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        rows_by_sheet = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would truncate the rows
            rows_by_sheet[sheet.title] = [list(map(format_cell, row)) for row in sheet.iter_rows(values_only=True)]
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise SasError(f"{path} is not a valid xlsx file ({get_error_summary(error)}). Save it again.") from error
    sheet_names = [
        name
        for name, rows in rows_by_sheet.items()
        if any(not find_missing_roles(_normalize_header(row), required) for row in rows[:MAX_HEADER_LINE_NUMBER])
    ]
    if len(sheet_names) > 1:
        raise SasError(
            f"{path} has a table in several sheets: {format_truncated_list(sheet_names)}. "
            "Merge them into one sheet with a split column, or remove all but one."
        )
    rows = rows_by_sheet[(sheet_names or list(rows_by_sheet))[0]]
    header_index = _find_header(path, rows[:MAX_HEADER_LINE_NUMBER], required)
    return _build_table(path, rows[header_index], islice(enumerate(rows, start=1), header_index + 1, None))


def _read_parquet(path: Path) -> Table:
    from pyarrow import ArrowException, parquet

    try:
        columns = parquet.read_table(path).to_pydict()
    except ArrowException as error:
        raise SasError(f"{path} is not a valid Parquet file ({get_error_summary(error)}). Write it again.") from error
    return Table.from_values(path, columns, range(1, len(next(iter(columns.values()), [])) + 1))


def _read_json_lines(path: Path) -> Table:
    records = {}
    for line_number, line in enumerate(io.StringIO(read_text(path)), start=1):
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError as error:
            raise SasError(f"Line {line_number} of {path} is not valid JSON ({error}). Correct it.") from error
        if not isinstance(record, dict):
            raise SasError(f"Line {line_number} of {path} is not a JSON object. Write one object per line.")
        if record:
            records[line_number] = record
    names = dict.fromkeys(chain.from_iterable(records.values()))
    return Table.from_values(path, {name: [row.get(name) for row in records.values()] for name in names}, list(records))


def _normalize_header(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _find_header(path: Path, rows: Sequence[Sequence[str]], required: RequiredColumns) -> int:
    """Return the index of the first row that has the `required` columns. The error shows the widest row."""
    headers = [_normalize_header(row) for row in rows]
    for index, header in enumerate(headers):
        if not find_missing_roles(header, required):
            return index
    widest_header = max(headers, key=lambda header: sum(map(bool, header)), default=[])
    raise MissingColumnError(path, widest_header, find_missing_roles(widest_header, required))


def _check_unique_columns(path: Path, header: list[str]) -> None:
    if repeated_names := sorted({name for name in header if name and header.count(name) > 1}):
        raise SasError(
            f"{path} has more than one column named {format_truncated_list(repeated_names)}. Rename or remove one."
        )


def _build_table(path: Path, header_cells: Sequence[str], rows: Iterable[NumberedRow]) -> Table:
    """Collect `rows` into columns, omitting empty rows and repetitions of the header."""
    header = _normalize_header(header_cells)
    _check_unique_columns(path, header)
    columns: list[list[str]] = [[] for _ in header]
    line_numbers = []
    for line_number, raw_cells in rows:
        cells = [cell.strip() for cell in raw_cells] + [""] * (len(header) - len(raw_cells))
        if not any(cells) or (
            cells[0].lower().lstrip("\ufeff") == header[0] and _normalize_header(cells[1:]) == header[1:]
        ):
            continue
        if any(cells[len(header) :]):
            raise SasError(
                f"Line {line_number} of {path} has more cells than the header's {len(header)}. "
                "Quote text that contains the delimiter."
            )
        for column, cell in zip(columns, cells, strict=False):
            column.append(cell)
        line_numbers.append(line_number)
    names = [name or f"column {index}" for index, name in enumerate(header, start=1)]
    return Table(path, dict(zip(names, columns, strict=True)), line_numbers)
