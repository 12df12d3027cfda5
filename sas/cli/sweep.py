"""`sas sweep` and `sas table`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from sas.cli.common import OutputOption, OverridesArgument, RecipeOption, print_line
from sas.errors import SasError, format_truncated_list

if TYPE_CHECKING:
    from sas.sweeps.config import Job

MAX_LISTED_FAILURES = 20

app = Typer()


@app.command("sweep")
def launch_sweep(
    name: Annotated[str, Argument(metavar="SWEEP", help="A YAML file, or a built-in sweep, such as table2.")],
    data_root: Annotated[Path, Option("--data", help="The directory that contains the datasets.")],
    output_directory: OutputOption,
    overrides: OverridesArgument = None,
    recipe: RecipeOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List and check the jobs, and estimate their cost.")] = False,
    gpus: Annotated[str | None, Option(help="The GPUs to run jobs on in parallel, such as 0,1,2,3.")] = None,
    jobs_per_gpu: Annotated[int, Option(min=1, help="The number of concurrent jobs on each of --gpus.")] = 1,
    cluster: Annotated[str | None, Option(help="Submit the jobs through submitit: slurm or local.")] = None,
    cluster_option: Annotated[list[str] | None, Option(help="A submitit parameter, such as gpus_per_node=1.")] = None,
) -> None:
    """Run every dataset, method and seed of a sweep. Accepts datasets=, methods=, seeds= and any run setting."""
    from sas.pipeline.recipes import parse_overrides
    from sas.sweeps.config import expand_jobs, load_sweep_config
    from sas.sweeps.gpus import select_gpus

    if gpus and cluster:
        raise SasError("--gpus and --cluster are mutually exclusive. Pass only one of them.")
    if jobs_per_gpu > 1 and not gpus:
        raise SasError(f"--jobs-per-gpu {jobs_per_gpu} requires --gpus. For a single GPU, pass --gpus 0.")
    worker_gpus = select_gpus(gpus) * jobs_per_gpu if gpus else []
    cluster_options = {
        key: int(value) if str(value).isdecimal() else value
        for key, value in parse_overrides(cluster_option or []).items()
    }
    sweep = load_sweep_config(name, recipe, overrides or [])
    jobs = expand_jobs(sweep, data_root)
    if dry_run:
        _print_cost_estimate(output_directory, jobs)
        return
    from sas.sweeps.directory import SweepDirectory
    from sas.sweeps.launcher import run_sweep

    failures = run_sweep(SweepDirectory(output_directory), sweep, jobs, worker_gpus, cluster, cluster_options)
    export_table([output_directory])
    if failures:
        lines = [f"  {job_name}: {cause}" for job_name, cause in failures.items()]
        raise SasError(
            f"{len(failures)} of {len(jobs)} jobs failed. Run the same command to retry them.\n"
            + format_truncated_list(lines, MAX_LISTED_FAILURES, "\n")
        )


@app.command("table")
def export_table(
    sweep_paths: Annotated[list[Path], Argument(metavar="DIR...", help="One or more sweep directories.")],
    output_format: Annotated[
        Literal["markdown", "csv", "latex"], Option("--format", help="The format to print.")
    ] = "markdown",
    layout: Annotated[
        Literal["long", "paper"], Option(help="The layout to print: one row per metric, or one row per model.")
    ] = "long",
    output_directory: Annotated[
        Path | None, Option("--out", help="The directory to write to. Default: DIR if there is one, otherwise none.")
    ] = None,
    verify: Annotated[bool, Option(help="Exclude runs whose data, models or code have changed.")] = True,
) -> None:
    """Print the table of one or more sweeps, and write it in every layout and format, with frontier.svg."""
    from sas.sweeps.aggregation import build_table
    from sas.sweeps.output import format_table, write_tables
    from sas.utils.progress import logger

    table = build_table(sweep_paths, verify)
    if output_directory or len(sweep_paths) == 1:
        write_tables(table, output_directory or sweep_paths[0])
    if layout == "paper":  # its caption omits the warnings, which may contain local paths
        for warning in table.warnings:
            logger.warning(warning)
    print_line(format_table(table, layout, output_format))


def _print_cost_estimate(sweep_path: Path, jobs: Sequence[Job]) -> None:
    from sas.sweeps.directory import SweepDirectory
    from sas.sweeps.dry_run import estimate_sweep_cost

    estimate = estimate_sweep_cost(SweepDirectory(sweep_path), jobs)
    for job_name, status in estimate.job_statuses.items():
        print_line(f"{job_name}: {status}")
    print_line(f"At most {estimate.request_count} MLLM requests, and about {estimate.disk_bytes / 1e9:.2f} GB of disk.")
    if estimate.errors:
        raise SasError("\n".join(estimate.errors))
