"""A sweep's table in the layout of the prompt-learning papers: methods as rows, and metrics by dataset as columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

from sas.data.benchmarks.registry import BENCHMARKS
from sas.sweeps.export import escape_formula, escape_latex, escape_markdown, render_csv, render_markdown
from sas.sweeps.table import (
    AVERAGE_DATASET,
    HARMONIC_MEAN_METRIC,
    TRAINING_TIME_METRIC,
    ResultRow,
    ResultTable,
    get_metric_title,
)

MAX_BLOCK_COLUMN_COUNT = 12  # a wider table is split into blocks of whole datasets
MAX_PAGE_ROW_COUNT = 50  # LaTeX does not break a float across pages
BLOCK_HEADER_ROW_COUNT = 4  # including the rules and the space between blocks
METHOD_TITLES = {
    "zero_shot": "Zero-shot",
    "coop": "CoOp",
    "cocoop": "CoCoOp",
    "kgcoop": "KgCoOp",
    "maple": "MaPLe",
    "promptsrc": "PromptSRC",
    "lasp": "LASP",
    "tcp": "TCP",
    "cpl": "CPL",
    "argue": "ArGue",
    "map": "MAP",
    "clip_adapter": "CLIP-Adapter",
    "tip_adapter": "Tip-Adapter",
    "tip_adapter_f": "Tip-Adapter-F",
    "clip_lora": "CLIP-LoRA",
    "mmrlpp": "MMRL++",
}
# Only the local loss is the paper's SAS, so the other components have their own titles.
SHIELD_PART_TITLES = {"cleaned pool": "SAP", "local loss": "SAS", "neutral refit": "refit"}
INCOMPLETE_MARK = "†"


class Column(NamedTuple):
    dataset: str
    metric: str


@dataclass(frozen=True)
class ModelRow:
    """The means of a method's baseline or of its shielded model."""

    title: str
    values: dict[Column, float]  # rounded as they are displayed
    incomplete_columns: frozenset[Column]  # those with a missing or stale run
    is_shielded: bool


@dataclass(frozen=True)
class PaperTable:
    title: str
    columns: list[Column]
    rows: list[ModelRow]
    notes: list[str]

    def is_best(self, row: ModelRow, column: Column) -> bool:
        """Return whether the row has the column's highest accuracy, or its lowest training time."""
        values = [other_row.values[column] for other_row in self.rows if column in other_row.values]
        select_best = min if column.metric == TRAINING_TIME_METRIC else max
        return len(values) > 1 and row.values.get(column) == select_best(values)


def build_paper_table(table: ResultTable) -> PaperTable:
    """Pivot `table`. A method has an average only if it has results on every dataset of the table."""
    datasets = {row.dataset for row in table.rows}
    rows_by_method: dict[str, dict[str, list[ResultRow]]] = {}
    for row in table.rows:
        rows_by_method.setdefault(row.method, {}).setdefault(row.variant, []).append(row)
    model_rows = []
    for method, rows_by_variant in rows_by_method.items():
        for variant, rows in rows_by_variant.items():
            has_every_dataset = {row.dataset for row in rows} == datasets
            rows_by_variant[variant] = [row for row in rows if has_every_dataset or row.dataset != AVERAGE_DATASET]
        model_rows += _build_model_rows(_get_method_title(method, list(rows_by_method)), rows_by_variant)

    dataset_order = list(dict.fromkeys([AVERAGE_DATASET, *(row.dataset for row in table.rows)]))
    unordered_columns = dict.fromkeys(column for model_row in model_rows for column in model_row.values)
    columns = sorted(unordered_columns, key=lambda column: dataset_order.index(column.dataset))
    return PaperTable(table.title, columns, model_rows, _build_notes(table, columns, model_rows))


def format_paper_markdown(table: PaperTable) -> str:
    cells = [["Method", *(escape_markdown(" ".join(_get_column_titles(column))) for column in table.columns)]]
    for row in table.rows:
        values = [_format_value(table, row, column, "**{}**", INCOMPLETE_MARK) for column in table.columns]
        cells.append([escape_markdown(row.title), *values])
    return render_markdown(table.title, cells, table.notes)


def format_paper_csv(table: PaperTable) -> str:
    """Format one line per model. An incomplete value is left empty, since CSV has no place for a mark."""
    lines = [["method", *(escape_formula(" ".join(_get_column_titles(column))) for column in table.columns)]]
    baseline_title = ""
    for row in table.rows:
        baseline_title = baseline_title if row.is_shielded else row.title
        title = f"{baseline_title} {row.title}" if row.is_shielded else row.title
        values = {column: value for column, value in row.values.items() if column not in row.incomplete_columns}
        lines.append([escape_formula(title), *(str(values.get(column, "")) for column in table.columns)])
    return render_csv(lines)


def format_paper_latex(table: PaperTable) -> str:
    """Format one `table*` environment per page. They need the booktabs package."""
    blocks_per_page = max(1, MAX_PAGE_ROW_COUNT // (len(table.rows) + BLOCK_HEADER_ROW_COUNT))
    lines: list[str] = []
    for page_blocks in batched(_split_into_blocks(table.columns), blocks_per_page, strict=False):
        caption = escape_latex(f"{table.title}, continued." if lines else " ".join([f"{table.title}.", *table.notes]))
        lines += [r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{2.5pt}", rf"\caption{{{caption}}}"]
        for columns in page_blocks:
            lines += [r"\par\medskip", *_format_latex_block(table, columns)]
        lines.append(r"\end{table*}")
    return "\n".join([*lines, ""])


def _build_model_rows(method_title: str, rows_by_variant: dict[str, list[ResultRow]]) -> list[ModelRow]:
    """Return each variant's baseline and shielded row. Variants with equal baselines share one baseline row."""
    baselines = [_select_model(method_title, rows, is_shielded=False) for rows in rows_by_variant.values()]
    has_common_baseline = len(baselines) > 1 and all(baseline == baselines[0] for baseline in baselines)
    model_rows = baselines[:1] if has_common_baseline else []
    for variant, rows in rows_by_variant.items():
        suffix = f" ({variant})" if variant else ""
        if not has_common_baseline:
            model_rows.append(_select_model(method_title + suffix, rows, is_shielded=False))
        shield_titles = [title for part, title in SHIELD_PART_TITLES.items() if any(part in row.shield for row in rows)]
        if shield_titles:
            title = "+ " + " + ".join(shield_titles) + (suffix if has_common_baseline else "")
            model_rows.append(_select_model(title, rows, is_shielded=True))
    return model_rows


def _select_model(title: str, rows: Sequence[ResultRow], is_shielded: bool) -> ModelRow:
    rows_by_column = {Column(row.dataset, row.metric): row for row in rows if row.values_by_seed}
    values = {
        column: round(row.means.shielded if is_shielded else row.means.baseline, 2)
        for column, row in rows_by_column.items()
    }
    incomplete_columns = [column for column, row in rows_by_column.items() if row.missing_count or row.stale_count]
    return ModelRow(title, values, frozenset(incomplete_columns), is_shielded)


def _get_method_title(method: str, all_methods: Sequence[str]) -> str:
    """Return a built-in method's published name, or a custom method's class name if that is unique."""
    titles = {name: METHOD_TITLES.get(name, name.rpartition(":")[2]) for name in all_methods}
    return titles[method] if list(titles.values()).count(titles[method]) == 1 else METHOD_TITLES.get(method, method)


def _get_column_titles(column: Column) -> tuple[str, str]:
    benchmark_names = {benchmark.directory_name: benchmark.name for benchmark in BENCHMARKS}
    dataset = Path(column.dataset).name if Path(column.dataset).is_absolute() else column.dataset
    metric_title = "HM" if column.metric == HARMONIC_MEAN_METRIC else get_metric_title(column.metric)
    return benchmark_names.get(dataset, dataset), metric_title


def _build_notes(table: ResultTable, columns: Sequence[Column], model_rows: Sequence[ModelRow]) -> list[str]:
    seed_counts = sorted({len(row.values_by_seed) for row in table.rows if row.values_by_seed}) or [0]
    seed_range = str(seed_counts[0]) if len(seed_counts) == 1 else f"{seed_counts[0]} to {seed_counts[-1]}"
    notes = [f"Accuracy in percent, mean over {seed_range} {'seed' if seed_counts == [1] else 'seeds'}; best in bold."]
    if any(column.metric == HARMONIC_MEAN_METRIC for column in columns):
        notes.append("HM: harmonic mean of base and new accuracy.")
    if any(row.incomplete_columns for row in model_rows):
        notes.append(f"{INCOMPLETE_MARK}: some runs are missing or stale.")
    return notes + table.setup_notes


def _format_value(table: PaperTable, row: ModelRow, column: Column, bold_template: str, incomplete_mark: str) -> str:
    if column not in row.values:
        return "n/a"
    text = f"{row.values[column]:.2f}"
    mark = incomplete_mark if column in row.incomplete_columns else ""
    return (bold_template.format(text) if table.is_best(row, column) else text) + mark


def _split_into_blocks(columns: Sequence[Column]) -> list[list[Column]]:
    blocks: list[list[Column]] = []
    for _, group in groupby(columns, key=lambda column: column.dataset):
        dataset_columns = list(group)
        if not blocks or len(blocks[-1]) + len(dataset_columns) > MAX_BLOCK_COLUMN_COUNT:
            blocks.append([])
        blocks[-1] += dataset_columns
    return blocks


def _format_latex_block(table: PaperTable, columns: Sequence[Column]) -> list[str]:
    dataset_headers = []
    rules = []
    first_position = 2  # positions start at 1, which holds the method
    for _, group in groupby(columns, key=lambda column: column.dataset):
        dataset_columns = list(group)
        dataset_title = escape_latex(_get_column_titles(dataset_columns[0])[0])
        dataset_headers.append(rf"\multicolumn{{{len(dataset_columns)}}}{{c}}{{{dataset_title}}}")
        rules.append(rf"\cmidrule(lr){{{first_position}-{first_position + len(dataset_columns) - 1}}}")
        first_position += len(dataset_columns)
    metric_headers = [escape_latex(_get_column_titles(column)[1]) for column in columns]
    lines = [rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule"]
    lines += [
        " & ".join(["", *dataset_headers]) + r" \\",
        " ".join(rules),
        " & ".join(["Method", *metric_headers]) + r" \\",
    ]
    for row in table.rows:
        if not row.is_shielded:
            lines.append(r"\midrule")
        title = (r"\quad " if row.is_shielded else "") + escape_latex(row.title)
        values = [_format_value(table, row, column, r"\textbf{{{}}}", r"\rlap{$^\dagger$}") for column in columns]
        lines.append(" & ".join([title, *values]) + r" \\")
    return [*lines, r"\bottomrule", r"\end{tabular}"]
