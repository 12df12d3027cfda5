"""Which finished runs of a sweep may enter its table. The runs of one cell differ by seed only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sas.errors import SasError, format_truncated_list, get_error_summary
from sas.pipeline.recipes import resolve_config
from sas.runs.directory import RunDirectory
from sas.runs.results import RunResults
from sas.settings import ConfigValues, flatten_dict, merge_dicts
from sas.sweeps.config import Job
from sas.sweeps.directory import SweepDirectory

SEED_INDEPENDENT_DEPENDENCIES = (
    "algorithm_version",
    "code",
    "corpus",
    "dataset",
    "models",
    "option_files",
    "supplied_attributes",
)


@dataclass(frozen=True)
class JobResult:
    job: Job
    results: RunResults | None = None  # None if the run is missing or stale
    stale_reason: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)  # what a current run shares with its cell's other seeds


def read_job_results(directory: SweepDirectory, verify: bool) -> list[JobResult]:
    """Return the result of each job, in table order. The most recently requested job of a cell defines the cell.

    Args:
        directory: The sweep.
        verify: Whether to compare each run with the current data, models and code, which must then be available.
    """
    index = directory.read_index()
    newest_first = sorted(index.entries, key=lambda entry: entry[0].command_index)[::-1]
    newest_job_by_variant: dict[str, Job] = {}
    newest_job_by_method: dict[str, Job] = {}
    data_path_by_dataset: dict[str, Path] = {}
    job_results = []
    for job, run_path in newest_first:
        variant_values = newest_job_by_variant.setdefault(job.variant, job).values
        method_values = newest_job_by_method.setdefault(job.method, job).method_values
        expected_overrides = merge_dicts(variant_values, method_values) | {"method": job.method}
        data_path = data_path_by_dataset.setdefault(job.dataset, job.data)
        if run_path is None or (results := RunDirectory(run_path).read_results()) is None:
            job_result = JobResult(job)
        elif job.shared != index.shared_hash or not is_same_config(job.overrides, expected_overrides):
            job_result = JobResult(job, stale_reason="the sweep's settings changed")
        elif not (_verify_run(directory, job, results, run_path, data_path) if verify else job.data == data_path):
            job_result = JobResult(job, stale_reason="the data, attributes, models or code changed")
        else:
            job_result = JobResult(job, results, properties=_collect_seed_independent_properties(run_path, results))
        job_results.append(job_result)
    results_by_key = {(result.job.cell, result.job.seed): result for result in exclude_inconsistent_seeds(job_results)}
    return [results_by_key[job.cell, job.seed] for job, _ in index.entries]


def exclude_inconsistent_seeds(job_results: Sequence[JobResult]) -> list[JobResult]:
    """Mark a run as stale if it differs by more than its seed from the first current run of its cell."""
    properties_by_cell: dict[tuple[str, str, str], dict[str, Any]] = {}
    checked_results = []
    for job_result in job_results:
        reason = None
        if job_result.results:
            expected_properties = properties_by_cell.setdefault(job_result.job.cell, job_result.properties)
            reason = _describe_difference(job_result.properties, expected_properties)
        checked_results.append(JobResult(job_result.job, stale_reason=reason) if reason else job_result)
    return checked_results


def is_same_config(first_overrides: ConfigValues, second_overrides: ConfigValues) -> bool:
    """Return whether two jobs' overrides resolve to the same result-affecting settings, apart from the seed."""
    second_overrides = second_overrides | {"seed": first_overrides["seed"]}
    return (
        first_overrides == second_overrides  # this case needs no import of a custom method
        or resolve_config(first_overrides).dump_result_affecting_fields()
        == resolve_config(second_overrides).dump_result_affecting_fields()
    )


def _verify_run(directory: SweepDirectory, job: Job, results: RunResults, run_path: Path, data_path: Path) -> bool:
    """Return whether the run is valid for the current data, models and code."""
    try:
        return directory.is_result_current(results, run_path, data_path)
    except SasError as error:
        raise SasError(
            f"Cannot verify that '{job.name}' is up to date ({get_error_summary(error)}). "
            "Pass --no-verify to skip the check."
        ) from error


def _collect_seed_independent_properties(run_path: Path, results: RunResults) -> dict[str, Any]:
    settings = flatten_dict(results.config.dump_result_affecting_fields())
    return {
        **{key: value for key, value in settings.items() if key != "seed"},
        "precision": results.backbone.precision,
        "backbone revision": results.backbone.revision,
        "edits of attributes.yaml": RunDirectory(run_path).has_edited_attributes(),
        **{key: value for key, value in results.dependencies or () if key in SEED_INDEPENDENT_DEPENDENCIES},
    }


def _describe_difference(properties: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Compare the keys that both have, since a later release may record more."""
    keys = [key for key, value in properties.items() if expected.get(key, value) != value]
    return f"another seed differs in {format_truncated_list(keys)}" if keys else None
