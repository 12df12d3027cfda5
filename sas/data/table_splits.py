"""Finding and decoding the splits of a table's rows."""

from collections import Counter
from collections.abc import Collection

from sas.config import DataConfig, SplitsConfig
from sas.data.columns import NO_COLUMN, normalize_column_name
from sas.data.dataset import SPLIT_BY_CODE, Split
from sas.data.split_names import SPLITS_HINT, SplitByName, match_split_names, parse_split_name, split_words
from sas.data.table_files import Table
from sas.errors import SasError, format_truncated_list

SPLIT_COLUMN_NAMES = frozenset({"split", "set", "subset", "partition"})  # these may hold the codes 0, 1 and 2
SPLIT_COLUMN_WORDS = frozenset({"split", "splits", "partition", "fold", "kfold"})
MAX_SPLIT_VALUE_COUNT = 20
BOOLEAN_BY_TEXT = {
    "1": True,
    "1.0": True,
    "true": True,
    "yes": True,
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
}


def find_split_column(table: Table, config: DataConfig, used_columns: Collection[str | None]) -> str | None:
    """Return the configured split column, or the column whose name or values denote splits, or None."""
    if config.split_column or "split" in table.columns:
        return table.find_column("split", config.split_column or "split")
    candidates = [name for name in table.columns if name not in used_columns and _is_split_column(table, name)]
    if len(candidates) > 1:
        raise SasError(
            f"{table.path} has several columns that look like a split: {format_truncated_list(candidates)}. "
            f"Set data.split_column to one of them, or to {NO_COLUMN}."
        )
    return candidates[0] if candidates else None


def decode_split_column(table: Table, column: str, config: SplitsConfig) -> SplitByName:
    """Return the split of each distinct cell. Raise at the first cell that is unknown or ambiguous."""
    cells = table.columns[column]
    cell_counts = Counter(cells)
    split_by_cell = match_split_names(cell_counts, config)
    if not split_by_cell and config == SplitsConfig():
        split_by_cell = _decode_flags(column, cell_counts) or _decode_codes(column, cell_counts)
    if unknown_cells := [cell for cell in cell_counts if cell not in split_by_cell]:
        # Among codes, the cell to report is the one that is not a code.
        cell = min(unknown_cells, key=lambda cell: config == SplitsConfig() and cell in SPLIT_BY_CODE)
        if not cell:
            raise SasError(
                f"{table.describe_row(cells.index(cell))} has no value in the split column '{column}'. "
                f"Fill it in, remove the line, or set data.split_column={NO_COLUMN}."
            )
        raise SasError(
            f"{table.describe_row(cells.index(cell))} has the split '{cell}' in the column '{column}', whose values "
            f"are {format_truncated_list(list(cell_counts), 10)}. Use train, val and test, or assign each value with "
            f"{SPLITS_HINT}. If the column is not a split, set data.split_column={NO_COLUMN}."
        )
    return split_by_cell


def find_split_directories(
    table: Table, path_column: str, label_column: str, config: SplitsConfig
) -> tuple[list[str], SplitByName]:
    """Return each row's split directory and their splits, if paths such as `train/a.jpg` denote several splits.

    A directory that all paths share, or that is named after a class, is not a split.
    """
    directories = [cell.replace("\\", "/").rpartition("/")[0] for cell in table.columns[path_column]]
    parts_by_directory = {directory: directory.split("/") for directory in dict.fromkeys(directories)}
    name_counts = Counter(name for parts in parts_by_directory.values() for name in set(parts))
    labels = {label.casefold() for label in set(table.columns[label_column])}
    names = [
        name for name, count in name_counts.items() if count < len(parts_by_directory) and name.casefold() not in labels
    ]
    split_by_name = match_split_names(sorted(names), config)
    if len(set(split_by_name.values())) < 2:
        return [], {}
    name_by_directory = {}
    for directory, parts in parts_by_directory.items():
        split_names = [name for name in parts if name in split_by_name]
        if len({split_by_name[name] for name in split_names}) != 1:
            raise SasError(
                f"{table.describe_row(directories.index(directory))} is not in exactly one of the split directories "
                f"{format_truncated_list(list(split_by_name))}. "
                f"Add a split column, or set data.split_column={NO_COLUMN}."
            )
        name_by_directory[directory] = split_names[0]
    return [name_by_directory[directory] for directory in directories], split_by_name


def _is_split_column(table: Table, column: str) -> bool:
    values = set(table.columns[column]) - {""}
    if not values:
        return False
    if normalize_column_name(column) in SPLIT_COLUMN_NAMES or SPLIT_COLUMN_WORDS.intersection(split_words(column)):
        return True
    if len(values) > MAX_SPLIT_VALUE_COUNT:
        return False
    if _get_flagged_split(column) and all(value.lower() in BOOLEAN_BY_TEXT for value in values):
        return True
    split_by_value = match_split_names(values, SplitsConfig())
    splits = set(split_by_value.values())
    # "train" among "bus" and "car", or "valid" beside "invalid", does not denote a split.
    return len(splits) > 1 or Split.TEST in splits or (splits == {Split.TRAIN} and len(split_by_value) == len(values))


def _get_flagged_split(column: str) -> Split | None:
    """Return the split of a Boolean column such as `is_test` or `is_training_image`."""
    return parse_split_name(normalize_column_name(column).removeprefix("is"))


def _decode_flags(column: str, cell_counts: Counter[str]) -> SplitByName:
    """Decode a Boolean column. Its other value means training, or for `is_train`, test."""
    flagged_split = _get_flagged_split(column)
    if not flagged_split or any(cell.lower() not in BOOLEAN_BY_TEXT for cell in cell_counts):
        return {}
    flagged_count = sum(count for cell, count in cell_counts.items() if BOOLEAN_BY_TEXT[cell.lower()])
    if flagged_split is Split.VALIDATION and 2 * flagged_count >= cell_counts.total():
        return {}  # `is_valid` probably marks usable rows
    other_split = Split.TEST if flagged_split is Split.TRAIN else Split.TRAIN
    return {cell: flagged_split if BOOLEAN_BY_TEXT[cell.lower()] else other_split for cell in cell_counts}


def _decode_codes(column: str, cell_counts: Counter[str]) -> SplitByName:
    """Decode 0, 1 and 2. Without a 2, the 0 must be the majority, because some tables mark training rows with 1."""
    code_by_cell = {cell: cell.removesuffix(".0") for cell in cell_counts}
    codes = set(code_by_cell.values())
    if normalize_column_name(column) not in SPLIT_COLUMN_NAMES or not {"0"} <= codes <= SPLIT_BY_CODE.keys():
        return {}
    if "2" not in codes and 2 * (cell_counts["0"] + cell_counts["0.0"]) <= cell_counts.total():
        return {}
    return {cell: SPLIT_BY_CODE[code] for cell, code in code_by_cell.items()}
