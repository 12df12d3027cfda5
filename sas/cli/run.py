"""`sas run` and its stages, `demo`, `predict`, `export` and `embed`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from sas.cli.common import DataArgument, OutputOption, OverridesArgument, RecipeOption
from sas.errors import SasError

if TYPE_CHECKING:
    from sas.pipeline.run import Stage

app = Typer()

DataOrRunArgument = Annotated[
    Path, Argument(metavar="DATA", help="A dataset directory, a table, a benchmark, or a run to continue.")
]
OptionalOutputOption = Annotated[Path | None, Option(help="The run directory to write. Not needed to continue a run.")]

STAGE_COMMANDS: dict[str, tuple[Stage, str]] = {
    "run": ("eval", "Probe, build pseudo categories, train with and without the shield, evaluate and report."),
    "probe": ("probe", "Run up to attributes.yaml."),
    "pseudo": ("pseudo", "Run up to the pseudo images."),
    "train": ("train", "Run up to model.safetensors."),
    "eval": ("eval", "Run up to results.json and the report. Finished stages are not repeated."),
}


def _add_stage_command(name: str, last_stage: Stage, description: str) -> None:
    """Register the command `name`, which runs the pipeline up to `last_stage`."""

    @app.command(name, help=description)
    def run_stages(
        data: DataOrRunArgument,
        overrides: OverridesArgument = None,
        out: OptionalOutputOption = None,
        recipe: RecipeOption = None,
    ) -> None:
        from sas.pipeline.recipes import resolve_data_and_overrides
        from sas.utils.files import is_run_directory

        data_path, values = resolve_data_and_overrides(data, recipe, overrides or [])
        if out is None and not is_run_directory(data):
            raise SasError("Name the run directory to write with --out DIR.")
        _run_and_print(data_path, out or data, values, last_stage)


for _name, (_last_stage, _description) in STAGE_COMMANDS.items():
    _add_stage_command(_name, _last_stage, _description)


@app.command()
def demo(out: OutputOption, overrides: OverridesArgument = None) -> None:
    """Run the pipeline on a small dataset with an injected shortcut. It needs no data and no API key."""
    from sas.pipeline.recipes import load_config_overrides

    values = load_config_overrides("demo", overrides or [])
    from sas.cache import get_cache_directory
    from sas.data.demo import create_demo_dataset

    _run_and_print(create_demo_dataset(get_cache_directory() / "demo"), out, values, "eval")


def _run_and_print(data_path: Path, output_directory: Path, values: dict[str, Any], last_stage: Stage) -> None:
    from sas.data.loading import load_dataset
    from sas.pipeline.recipes import get_data_config

    dataset = load_dataset(data_path, get_data_config(values))  # a wrong path fails before the model libraries load
    from sas.cli.common import print_line, print_results
    from sas.pipeline.context import prepare_run
    from sas.pipeline.run import run_pipeline

    context = prepare_run(dataset, output_directory, values)
    results = run_pipeline(context, last_stage)
    if not context.distributed.is_main_process:
        return
    directory = context.directory
    if results:
        print_results(results, directory.report_path)
    else:
        output_paths = {
            "probe": directory.attributes_path,
            "pseudo": directory.pseudo_images.path,
            "train": directory.model_path,
        }
        print_line(f"Wrote {output_paths[last_stage]}")


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A finished run directory.")],
    images: Annotated[list[Path], Argument(help="Image files, or directories of them.")],
    classes: Annotated[
        list[str] | None, Option(help="Any class names: comma-separated, or one per repeated option.")
    ] = None,
    model: Annotated[str, Option(help="zero_shot, baseline or shielded.")] = "shielded",
    backbone: Annotated[str | None, Option(help="The new location of the run's backbone, if it has moved.")] = None,
    classifier: Annotated[str | None, Option(help="The new location of the run's classifier, if it has moved.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every class's probability, as JSON.")] = False,
) -> None:
    """Classify images with a finished run."""
    from sas.cli.common import print_line
    from sas.data.images import check_images
    from sas.data.listing import expand_image_directories

    images = expand_image_directories(images)
    check_images(image for image in images if not image.is_file())  # before the model libraries load
    from sas.runs.loading import load_model

    class_names = classes[0].split(",") if classes and len(classes) == 1 else classes or []
    predictions = load_model(run, model, backbone, classifier=classifier).predict(images, class_names)
    if as_json:
        print_line(json.dumps(predictions, indent=2, ensure_ascii=False))
    else:
        print_line("\n".join(f"{row['image']}\t{row['name']}\t{row['probability']:.3f}" for row in predictions))


@app.command()
def export(
    run: Annotated[Path, Argument(help="A finished run directory.")],
    out: Annotated[Path, Option(help="A new or empty directory for model.onnx.")],
    model: Annotated[str, Option(help="zero_shot, baseline or shielded.")] = "shielded",
    backbone: Annotated[str | None, Option(help="The new location of the run's backbone, if it has moved.")] = None,
    classifier: Annotated[str | None, Option(help="The new location of the run's classifier, if it has moved.")] = None,
) -> None:
    """Write a model as ONNX, with its labels and preprocessing, for serving without sas."""
    from sas.cli.common import print_line
    from sas.runs.export import export_model

    for path in export_model(run, out, model, backbone=backbone, classifier=classifier):
        print_line(f"Wrote {path}")


@app.command()
def embed(
    data: DataArgument,
    out: Annotated[Path, Option(help="The .npz file to write.")],
    overrides: OverridesArgument = None,
) -> None:
    """Write the embedding, label and group of every image. Takes backbone=, classifier=, precision= and data.KEY=."""
    from sas.pipeline.recipes import load_config_overrides, resolve_config

    config = resolve_config(load_config_overrides(None, overrides or []))
    from sas.cli.common import print_line
    from sas.pipeline.embed import write_embeddings

    if sample_count := write_embeddings(data, out, config):
        print_line(f"Wrote {sample_count} embeddings to {out}")
