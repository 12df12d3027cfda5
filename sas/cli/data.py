"""The `sas data` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from sas.cli.common import DataArgument, OutputOption, RecipeOption, print_line
from sas.errors import SasError

if TYPE_CHECKING:
    from sas.config import DataConfig

app = Typer(help="Check, download or modify a dataset.", no_args_is_help=True)

# The arguments after DATA are `data.KEY=VALUE` settings.
ACCEPT_SETTINGS = {"allow_extra_args": True}


@app.command("check", context_settings=ACCEPT_SETTINGS)
def check_dataset(
    context: Context,
    data: Annotated[Path, Argument(help="A dataset, or a directory that contains benchmarks.")],
    quick: Annotated[bool, Option("--quick", help="Check that the files exist, without decoding them.")] = False,
    recipe: RecipeOption = None,
) -> None:
    """Show how a dataset is read, and list every problem in it. Takes data.KEY=VALUE settings after DATA."""
    from sas.data.checks import check_data

    reports = check_data(data, quick, _load_data_config(recipe, context.args))
    for report in reports:
        lines = [*report.summary, *(f"Problem: {text}" for text in report.problems)]
        lines += [f"Note: {text}" for text in report.notes]
        print_line("\n  ".join([report.title, *lines]))
    if count := sum(len(report.problems) for report in reports):
        raise SasError(f"The problems are listed above ({count} in all).")


@app.command("plant", context_settings=ACCEPT_SETTINGS)
def plant_shortcut(
    context: Context,
    data: DataArgument,
    out: OutputOption,
    kind: Annotated[str, Option(help="background, object, caption, tag or colour.")] = "background",
    rate: Annotated[
        float, Option(min=0, max=1, help="The fraction of training images with their class's value.")
    ] = 0.95,
    images: Annotated[Path | None, Option(help="Backgrounds or objects, in one subdirectory per value.")] = None,
    per_class: Annotated[int | None, Option(min=1, help="The maximum image count per class and split.")] = None,
    seed: int = 1,
) -> None:
    """Copy a dataset with a known shortcut and four test sets. Takes data.KEY=VALUE settings after DATA."""
    from sas.data.loading import ensure_train_test_split, load_dataset
    from sas.data.shortcut_injection import inject_shortcut
    from sas.data.shortcuts import build_shortcut

    shortcut = build_shortcut(kind, images)
    dataset = ensure_train_test_split(load_dataset(data, _load_data_config(None, context.args)))
    for table_path in inject_shortcut(dataset, out, shortcut, rate, seed, per_class):
        print_line(f"Wrote {table_path}")


@app.command("download")
def download_benchmarks(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Benchmarks, such as eurosat or OxfordPets.")],
    out: Annotated[Path, Option(help="The data root. Each benchmark gets a directory in it.")],
) -> None:
    """Download benchmarks into CoOp's layout, with the published splits. An interrupted download resumes."""
    from sas.data.benchmarks.download import download_benchmark, find_benchmarks

    errors = []
    for spec in find_benchmarks(names):
        try:
            print_line(f"{spec.name} is complete in {download_benchmark(spec, out)}")
        except SasError as error:
            errors.append(str(error))
    if errors:
        raise SasError("\n".join(errors))


def _load_data_config(recipe: str | None, overrides: list[str]) -> DataConfig:
    from sas.pipeline.recipes import get_data_config, load_config_overrides

    return get_data_config(load_config_overrides(recipe, overrides))
