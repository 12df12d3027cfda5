"""Execution of a sweep's jobs on a cluster, through submitit."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import submitit

from sas.errors import SasError, get_error_summary
from sas.sweeps.config import Job
from sas.sweeps.gpus import list_visible_gpus
from sas.sweeps.worker import Worker, build_cpu_environment
from sas.utils.progress import logger

DEFAULT_PARAMETERS = {"name": "sas", "timeout_min": 24 * 60, "cpus_per_task": 4}
# submitit validates its parameters with these, and raises RuntimeError if sbatch fails.
SUBMISSION_ERRORS = (ValueError, NameError, TypeError, AssertionError, RuntimeError, subprocess.CalledProcessError)


@dataclass
class ClusterTask(submitit.helpers.Checkpointable):
    """Runs one job. submitit requeues a `Checkpointable` after a timeout or preemption, and the run then resumes."""

    sweep_path: Path
    environment: dict[str, str]

    def __call__(self, job: Job, log_path: Path) -> str | None:
        cpu_count = os.process_cpu_count() or 1
        # Slurm confines a job to its CPUs only if the cluster has a task plugin.
        cpu_count = min(cpu_count, int(os.environ.get("SLURM_CPUS_ON_NODE", cpu_count)))
        # Slurm signals every process of a job. If the worker died first, the job would count as failed.
        requeue_signals = [signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"], signal.SIGTERM]
        worker = Worker(self.sweep_path, build_cpu_environment(cpu_count) | self.environment, requeue_signals)
        try:
            return worker.run_job(job, log_path)
        finally:
            worker.close()


def run_on_cluster(
    sweep_path: Path, jobs: Sequence[tuple[Job, Path]], cluster: str, options: Mapping[str, Any]
) -> list[str | None]:
    """Submit the jobs as arrays of at most the cluster's maximum size, and wait for them.

    Args:
        sweep_path: The sweep directory.
        jobs: Each job with the path of its log.
        cluster: The name of a submitit executor.
        options: submitit's parameters, and `max_num_timeout`, the maximum number of requeues after a timeout.

    Returns:
        For each job, the cause of its failure, or None.
    """
    environment = {}
    if cluster == "local":  # this executor would replace an inherited allocation with the GPUs from 0
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(list_visible_gpus()[: options.get("gpus_per_node", 0)])
    task = ClusterTask(sweep_path.absolute(), environment)
    handles: list[submitit.Job] = []
    unsubmitted_cause = None
    try:
        executor = _build_executor(sweep_path, cluster, options)
        array_size = read_max_array_size() if cluster == "slurm" else len(jobs)
        for array_jobs in batched(jobs, array_size, strict=False):
            handles += executor.map_array(task, *zip(*array_jobs, strict=True))
    except SUBMISSION_ERRORS as error:
        message = f"Cannot submit to '{cluster}' ({get_error_summary(error)})"
        if not handles:
            raise SasError(f"{message}. Check --cluster and --cluster-option.") from error
        unsubmitted_cause = message  # for example, a limit on the user's queued jobs
        logger.warning(f"{message}. {len(jobs) - len(handles)} jobs were not submitted.")
    logger.info(f"Submitted {len(handles)} jobs. They keep running if this command is stopped.")
    causes = [_wait_for_job(handle) for handle in handles]
    return causes + [unsubmitted_cause] * (len(jobs) - len(handles))


def read_max_array_size() -> int:
    """Return the maximum number of tasks in a Slurm job array. A limit of 0 disables arrays."""
    config_text = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=True).stdout
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config_text)
    return max(1, min(map(int, limits)))


def _build_executor(sweep_path: Path, cluster: str, options: Mapping[str, Any]) -> submitit.AutoExecutor:
    parameters: dict[str, Any] = DEFAULT_PARAMETERS | dict(options)
    if "slurm_cpus_per_gpu" in options and "cpus_per_task" not in options:  # sbatch rejects the two together
        del parameters["cpus_per_task"]
    executor_arguments = {}
    if "max_num_timeout" in parameters:
        executor_arguments[f"{cluster}_max_num_timeout"] = parameters.pop("max_num_timeout")
    executor = submitit.AutoExecutor(sweep_path / "jobs" / "submitit", cluster, **executor_arguments)
    executor.update_parameters(**parameters)
    return executor


def _wait_for_job(handle: submitit.Job) -> str | None:
    """Wait for the job, and return the cause of its failure, or None if it succeeds."""
    if handle.exception():
        return f"cluster job {handle.job_id} timed out too often, was canceled or crashed; see {handle.paths.stderr}"
    return handle.result()
