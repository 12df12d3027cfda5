"""Combination of several sweeps' results, such that the runs of a cell still differ by seed only."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sas.sweeps.config import Job
from sas.sweeps.staleness import JobResult, exclude_inconsistent_seeds, is_same_config


def merge_job_results(results_by_sweep: Mapping[str, Sequence[JobResult]]) -> list[JobResult]:
    """Merge the results of sweeps, which are given by a unique label.

    Sweeps that run a method and variant with the same settings fill the same rows, with further datasets or seeds.
    With other settings, the rows stay apart, and their variant gets the label of the first sweep that has them.
    """
    # By variant and method: one job of each distinct configuration, by the label of its first sweep.
    configurations: dict[tuple[str, str], dict[str, Job]] = {}
    labeled_results = []
    for sweep_label, job_results in results_by_sweep.items():
        oldest_first = sorted((job_result.job for job_result in job_results), key=lambda job: job.command_index)
        labels = {}
        for key, newest_job in {(job.variant, job.method): job for job in oldest_first}.items():
            jobs_by_label = configurations.setdefault(key, {})
            matches = (
                label for label, job in jobs_by_label.items() if is_same_config(job.overrides, newest_job.overrides)
            )
            labels[key] = next(matches, sweep_label)
            jobs_by_label.setdefault(labels[key], newest_job)
        labeled_results += [(labels[result.job.variant, result.job.method], result) for result in job_results]

    merged_results: dict[tuple[tuple[str, str, str], int], JobResult] = {}
    for label, job_result in labeled_results:
        job = job_result.job
        if len(configurations[job.variant, job.method]) > 1:
            job = job.model_copy(update={"variant": ", ".join(filter(None, [label, job.variant]))})
        previous_result = merged_results.get((job.cell, job.seed))
        if previous_result is None or previous_result.results is None:  # a seed counts once
            merged_results[job.cell, job.seed] = replace(job_result, job=job)
    return exclude_inconsistent_seeds(list(merged_results.values()))
