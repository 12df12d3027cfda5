"""Arguments and output helpers that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

if TYPE_CHECKING:
    from sas.runs.results import RunResults

DataArgument = Annotated[Path, Argument(help="A directory of class directories, a CSV file or a benchmark.")]
OutputOption = Annotated[Path, Option("--out", help="The output directory.")]
RecipeOption = Annotated[str | None, Option("--config", help="A YAML file, or a built-in recipe, such as paper.")]
OverridesArgument = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as shots=4.")]


def print_line(text: str) -> None:
    print(text, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column holds labels and whose other columns are right-aligned."""
    table = Table(*header, box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def print_results(results: RunResults, report_path: Path) -> None:
    """Print a run's summary, its notes, its metrics and the path of its report."""
    from sas.report.html import format_percent
    from sas.report.summary import MODEL_TITLES, build_metric_rows, get_split_title

    print_line(results.finding)
    for note in results.notes:
        print_line(f"Note: {note}")
    header = [f"On {get_split_title(results)} images", *MODEL_TITLES.values()]
    print_table(header, ([title, *map(format_percent, values)] for title, values in build_metric_rows(results)))
    print_line(f"Report: {report_path}")
