"""Aggregation of a sweep's runs into a table, over seeds and datasets."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from sas.config import ModelVariant
from sas.methods.method_files import get_method_file
from sas.report.summary import METRIC_TITLES
from sas.runs.results import RunResults
from sas.sweeps.directory import SweepDirectory
from sas.sweeps.merging import merge_job_results
from sas.sweeps.published import PublishedResults
from sas.sweeps.staleness import JobResult, read_job_results
from sas.sweeps.table import (
    BASE_METRIC,
    HARMONIC_MEAN_METRIC,
    NEW_METRIC,
    SPLIT_PREFIX,
    TRAINING_TIME_METRIC,
    MetricPair,
    ResultRow,
    ResultTable,
    compute_average_row,
    compute_harmonic_mean_row,
)


def build_table(sweep_paths: Sequence[Path], verify: bool = True) -> ResultTable:
    """Aggregate the current runs of one or more sweeps. With `verify`, their data and backbones must be available."""
    sweep_paths = list({path.resolve(): path for path in sweep_paths}.values())
    sweeps = [SweepDirectory(path).read_index().config for path in sweep_paths]
    labels = _strip_common_parent([path.resolve() for path in sweep_paths])
    job_results = merge_job_results(
        {label: read_job_results(SweepDirectory(path), verify) for label, path in zip(labels, sweep_paths, strict=True)}
    )
    results_by_method: dict[tuple[str, str], list[JobResult]] = {}
    for job_result in job_results:
        results_by_method.setdefault((job_result.job.variant, job_result.job.method), []).append(job_result)
    published_names = {sweep.published for sweep in sweeps if sweep.published}
    published = PublishedResults(published_names.pop() if len(published_names) == 1 else None)
    include_times = any(sweep.times for sweep in sweeps)
    method_labels = _get_method_labels({method for _, method in results_by_method})
    rows = [
        replace(row, method=method_labels[row.method])
        for method_results in results_by_method.values()
        for row in _build_method_rows(method_results, published, include_times)
    ]
    title = "; ".join(dict.fromkeys(sweep.title for sweep in sweeps))
    setup_notes = sorted(set(map(_describe_setup, _list_runs(job_results))))
    return ResultTable(title, rows, setup_notes, _collect_warnings(job_results, verify))


def _get_method_labels(methods: Collection[str]) -> dict[str, str]:
    """Return each method's name in the table. That of a method file omits the directories that all files share."""
    paths = {method: Path(method) for method in methods if get_method_file(method)}
    return {method: method for method in methods} | dict(zip(paths, _strip_common_parent(paths.values()), strict=True))


def _strip_common_parent(paths: Collection[Path]) -> list[str]:
    return [os.path.relpath(path, os.path.commonpath([other.parent for other in paths])) for path in paths]


def _build_method_rows(
    job_results: Sequence[JobResult], published: PublishedResults, include_times: bool
) -> list[ResultRow]:
    """Return one method's rows for each dataset, and their averages if there are several datasets."""
    results_by_dataset: dict[str, list[JobResult]] = {}
    for job_result in job_results:
        results_by_dataset.setdefault(job_result.job.dataset, []).append(job_result)
    rows = [
        replace(row, published=published.get_accuracy(_list_runs(cell_results), row.metric))
        for cell_results in results_by_dataset.values()
        for row in _build_cell_rows(cell_results, include_times)
    ]
    if len(results_by_dataset) == 1:
        return rows
    return rows + [
        replace(row, published=published.get_average_accuracy(_list_runs(job_results), row.metric))
        for row in _build_average_rows(rows, len(results_by_dataset))
    ]


def _build_cell_rows(job_results: Sequence[JobResult], include_times: bool) -> list[ResultRow]:
    """Return one row per metric, or a single row without a metric if the cell has no current run."""
    runs = _list_runs(job_results)
    stale_count = sum(job_result.stale_reason is not None for job_result in job_results)
    variant, dataset, method = job_results[0].job.cell
    empty_row = ResultRow(
        variant=variant,
        method=method,
        dataset=dataset,
        shield=" / ".join(sorted({" + ".join(run.shield.parts) or "none" for run in runs})),
        missing_count=len(job_results) - len(runs) - stale_count,
        stale_count=stale_count,
    )
    values_by_metric: dict[str, dict[int, MetricPair]] = {}
    for run in runs:
        shielded_values = _get_metric_values(run, ModelVariant.SHIELDED, include_times)
        for metric, baseline_value in _get_metric_values(run, ModelVariant.BASELINE, include_times).items():
            values_by_seed = values_by_metric.setdefault(metric, {})
            shielded_value = shielded_values[metric]
            if baseline_value is not None and shielded_value is not None:
                values_by_seed[run.config.seed] = MetricPair(baseline_value, shielded_value)
    rows = [replace(empty_row, metric=metric, values_by_seed=values) for metric, values in values_by_metric.items()]
    return _insert_harmonic_mean_row(rows) or [empty_row]


def _get_metric_values(run: RunResults, model: ModelVariant, include_times: bool) -> dict[str, float | None]:
    """Return the model's metrics by key. A value is None if it is undefined, as for an empty counter group."""
    metrics = run.models[model]
    if metrics.splits:
        values = {SPLIT_PREFIX + name: split_metrics.accuracy for name, split_metrics in metrics.splits.items()}
        if metrics.target_mean is not None:
            values["target_mean"] = metrics.target_mean
    else:
        values = {key: getattr(metrics, key) for key in METRIC_TITLES if key in metrics.model_fields_set}
    if include_times:
        values[TRAINING_TIME_METRIC] = run.training_seconds[model]
    return values


def _build_average_rows(rows: Sequence[ResultRow], dataset_count: int) -> list[ResultRow]:
    """Average only the metrics that every dataset has, so that an average never hides a missing dataset."""
    rows_by_metric: dict[str, list[ResultRow]] = {}
    for row in rows:
        if row.metric not in ("", HARMONIC_MEAN_METRIC):
            rows_by_metric.setdefault(row.metric, []).append(row)
    complete_groups = [metric_rows for metric_rows in rows_by_metric.values() if len(metric_rows) == dataset_count]
    return _insert_harmonic_mean_row(list(map(compute_average_row, complete_groups)))


def _insert_harmonic_mean_row(rows: list[ResultRow]) -> list[ResultRow]:
    """Insert the harmonic mean after the base and new rows, which come first in a base-to-new cell."""
    if [row.metric for row in rows[:2]] != [BASE_METRIC, NEW_METRIC]:
        return rows
    base_row, new_row, *other_rows = rows
    return [base_row, new_row, compute_harmonic_mean_row(base_row, new_row), *other_rows]


def _describe_setup(run: RunResults) -> str:
    config = run.config
    # Only the last component of a local model directory is shown.
    backbone = re.sub(r"^(open_clip:)?/.*/", r"\1", config.backbone)
    parts = [backbone, f"{config.shots} shots", f"{config.schedule} schedule"]
    if config.evaluation.split == "val":
        parts.append("validation split")
    if config.evaluation.images:
        parts.append(f"at most {config.evaluation.images} evaluated images per class")
    return ", ".join(parts) + "."


def _collect_warnings(job_results: Sequence[JobResult], verify: bool) -> list[str]:
    warnings = [note for run in _list_runs(job_results) for note in run.notes]
    warnings += [f"Stale runs are excluded: {result.stale_reason}." for result in job_results if result.stale_reason]
    if not verify:
        warnings.append("The runs were not verified against the current data, models and code.")
    return list(dict.fromkeys(warnings))


def _list_runs(job_results: Sequence[JobResult]) -> list[RunResults]:
    return [job_result.results for job_result in job_results if job_result.results]
