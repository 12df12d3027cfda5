"""The files that `sas table` writes."""

from pathlib import Path

from sas.sweeps.export import format_csv, format_latex, format_markdown
from sas.sweeps.paper_table import build_paper_table, format_paper_csv, format_paper_latex, format_paper_markdown
from sas.sweeps.plot import plot_accuracy_tradeoff
from sas.sweeps.table import ResultTable
from sas.utils.files import write_atomically

FILE_STEMS = {"long": "table", "paper": "paper_table"}  # by layout
FILE_SUFFIXES = {"markdown": "md", "csv": "csv", "latex": "tex"}  # by format


def format_table(table: ResultTable, layout: str, output_format: str) -> str:
    """Return the table's text in a layout of `FILE_STEMS` and a format of `FILE_SUFFIXES`."""
    if layout == "long":
        return {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}[output_format](table)
    formatters = {"markdown": format_paper_markdown, "csv": format_paper_csv, "latex": format_paper_latex}
    return formatters[output_format](build_paper_table(table))


def write_tables(table: ResultTable, output_directory: Path) -> None:
    """Write the table in every layout and format, and its trade-off plot."""
    for layout, stem in FILE_STEMS.items():
        for output_format, suffix in FILE_SUFFIXES.items():
            write_atomically(output_directory / f"{stem}.{suffix}", format_table(table, layout, output_format))
    if svg := plot_accuracy_tradeoff(table):
        write_atomically(output_directory / "frontier.svg", svg)
    else:
        (output_directory / "frontier.svg").unlink(missing_ok=True)
