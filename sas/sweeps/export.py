"""A sweep's table as Markdown, CSV and LaTeX, with one row per metric."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from sas.sweeps.table import ResultRow, ResultTable, get_metric_title

STATISTICS_NOTE = "Percent: mean ± population standard deviation over seeds. Gains are paired by seed."
HEADER = ("Variant", "Method", "Dataset", "Measure", "Baseline", "Shielded", "Gain", "Published", "Shield", "Seeds")
CSV_HEADER = (
    *("variant", "method", "dataset", "measure", "shield"),
    *("baseline", "baseline_deviation", "shielded", "shielded_deviation", "gain", "gain_deviation"),
    *("published_baseline", "published_shielded", "seeds", "missing", "stale"),
)
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be parsed as arguments of the preceding `\\`.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def format_markdown(table: ResultTable) -> str:
    cells = [[escape_markdown(cell) for cell in row] for row in _build_cells(table)]
    return render_markdown(table.title, cells, [STATISTICS_NOTE, *table.setup_notes, *table.warnings])


def format_latex(table: ResultTable) -> str:
    """Format a `table` environment, which needs the booktabs package."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in _build_cells(table))
    caption = escape_latex(" ".join([f"{table.title}.", STATISTICS_NOTE, *table.setup_notes, *table.warnings]))
    column_types = "l" * len(_build_cells(table)[0])
    lines = [r"\begin{table}", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{column_types}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def format_csv(table: ResultTable) -> str:
    rows: list[Sequence[object]] = [CSV_HEADER]
    for row in table.rows:
        names = map(escape_formula, [row.variant, row.method, row.dataset, get_metric_title(row.metric), row.shield])
        statistics = [f"{value:.4f}" for pair in row.mean_and_std for value in pair] or [""] * 6
        rows.append([*names, *statistics, *row.published, len(row.values_by_seed), row.missing_count, row.stale_count])
    return render_csv(rows)


def render_markdown(title: str, cells: Sequence[Sequence[str]], notes: Iterable[str]) -> str:
    """Render a heading, a table and a paragraph of notes. `cells` start with the header, and are already escaped."""
    from tabulate import tabulate

    body = tabulate(cells[1:], cells[0], tablefmt="github", disable_numparse=True)
    return f"### {escape_markdown(title)}\n\n{body}\n\n{escape_markdown(' '.join(notes))}\n"


def render_csv(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax. An underscore inside a word has no meaning, and stays as it is."""
    return re.sub(r"[\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def escape_formula(text: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _build_cells(table: ResultTable) -> list[tuple[str, ...]]:
    """Return the header and the rows as text, without the columns that are empty in every row."""
    columns = zip(HEADER, *map(_format_row, table.rows), strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def _format_row(row: ResultRow) -> list[str]:
    statistics = ["n/a"] * 3
    if row.values_by_seed:
        signs = ("-", "-", "+")  # only the gain shows a plus sign
        statistics = [
            f"{mean:{sign}.1f} ± {std:.1f}" for (mean, std), sign in zip(row.mean_and_std, signs, strict=True)
        ]
    published = " / ".join(f"{value:.2f}" for value in row.published if value is not None)
    names = [row.variant, row.method, row.dataset, get_metric_title(row.metric)]
    return [*names, *statistics, published, row.shield, _format_seed_count(row)]


def _format_seed_count(row: ResultRow) -> str:
    excluded_counts = {"missing": row.missing_count, "stale": row.stale_count}
    details = ", ".join(f"{count} {status}" for status, count in excluded_counts.items() if count)
    return f"{len(row.values_by_seed)} ({details})" if details else str(len(row.values_by_seed))
