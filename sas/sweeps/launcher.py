"""Selection of a sweep's unfinished jobs, and their dispatch to this process, GPUs or a cluster."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sas.errors import SasError
from sas.pipeline.run import is_run_finished
from sas.runs.directory import RunDirectory
from sas.sweeps.config import Job, SweepConfig
from sas.sweeps.directory import JobEntry, SweepDirectory
from sas.sweeps.gpus import run_on_gpus
from sas.sweeps.worker import execute_job
from sas.utils.progress import logger


def run_sweep(
    directory: SweepDirectory,
    sweep: SweepConfig,
    jobs: Sequence[Job],
    worker_gpus: Sequence[str] = (),
    cluster: str | None = None,
    cluster_options: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """Record `jobs` in sweep.json and run the unfinished ones. A failed job does not stop the others.

    Args:
        directory: The sweep directory.
        sweep: The sweep that `jobs` were expanded from.
        jobs: The jobs, in execution order.
        worker_gpus: The `CUDA_VISIBLE_DEVICES` value of each worker process. If empty, jobs run in this process.
        cluster: The name of a submitit executor, which replaces `worker_gpus`.
        cluster_options: The executor's parameters.

    Returns:
        The cause of each failure, by job name.
    """
    directory.check_is_usable()
    failures = {}
    entries: list[JobEntry] = []
    pending_jobs: list[tuple[Job, Path]] = []
    for job in jobs:
        run_path = None
        try:
            _, _, run_path = directory.plan_job(job)
            # Opening a run initializes the accelerator, which a process that only dispatches jobs does not need.
            if not (RunDirectory(run_path).results_path.is_file() and is_run_finished(directory.open_run(job))):
                pending_jobs.append((job, directory.get_log_path(run_path)))
        except SasError as error:
            failures[job.name] = str(error)
        entries.append((job, run_path))
    directory.update_index(sweep, entries)
    logger.info(f"Jobs: {len(jobs) - len(pending_jobs) - len(failures)} finished, {len(pending_jobs)} to run.")

    if pending_jobs and (cluster or worker_gpus):
        directory.log_directory.mkdir(exist_ok=True)
        directory.release_backbone()
    if pending_jobs and cluster:
        from sas.sweeps.cluster import run_on_cluster

        causes = run_on_cluster(directory.path, pending_jobs, cluster, cluster_options or {})
    elif pending_jobs and worker_gpus:
        causes = run_on_gpus(directory.path, pending_jobs, worker_gpus)
    else:
        causes = []
        for job_number, (job, _) in enumerate(pending_jobs, 1):
            logger.info(f"[{job_number}/{len(pending_jobs)}] {job.name}")
            causes.append(execute_job(directory, job))
    return failures | {job.name: cause for (job, _), cause in zip(pending_jobs, causes, strict=True) if cause}
