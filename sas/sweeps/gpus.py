"""Parallel execution of a sweep's jobs on the GPUs of this host."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from sas.errors import SasError
from sas.sweeps.config import Job
from sas.sweeps.worker import Worker, build_cpu_environment
from sas.utils.progress import logger


def list_visible_gpus() -> list[str]:
    """Return the `CUDA_VISIBLE_DEVICES` entry of each GPU that this process may use."""
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [entry.strip() for entry in variable.split(",") if entry.strip() not in ("", "-1")]
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def select_gpus(indices_text: str) -> list[str]:
    """Convert the value of `--gpus`, whose indices count the visible GPUs, to `CUDA_VISIBLE_DEVICES` entries."""
    gpus_by_index = {str(index): gpu for index, gpu in enumerate(list_visible_gpus())}
    indices = [index.strip() for index in indices_text.split(",")]
    if not gpus_by_index.keys() >= set(indices):
        raise SasError(
            f"--gpus {indices_text} is invalid. It takes indices from 0 into the visible GPUs, of which there are "
            f"{len(gpus_by_index)} (CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')!r})."
        )
    return [gpus_by_index[index] for index in indices]


def run_on_gpus(sweep_path: Path, jobs: Sequence[tuple[Job, Path]], worker_gpus: Sequence[str]) -> list[str | None]:
    """Run the jobs on a pool of workers.

    Args:
        sweep_path: The sweep directory.
        jobs: Each job with the path of its log.
        worker_gpus: The `CUDA_VISIBLE_DEVICES` value of each worker. Workers may share a GPU.

    Returns:
        For each job, the cause of its failure, or None.
    """
    worker_gpus = worker_gpus[: len(jobs)]
    cpu_environment = build_cpu_environment((os.process_cpu_count() or 1) // len(worker_gpus))
    workers = [Worker(sweep_path, cpu_environment | {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in worker_gpus]
    idle_workers: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_on_idle_worker(job: Job, log_path: Path) -> str | None:
        worker = idle_workers.get()
        logger.info(f"GPU {worker.environment['CUDA_VISIBLE_DEVICES']}: {job.name}")
        try:
            return worker.run_job(job, log_path)
        finally:
            idle_workers.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        causes = list(pool.map(run_on_idle_worker, *zip(*jobs, strict=True)))
        for worker in workers:
            worker.close()
        return causes
    finally:  # after an interrupt, jobs are still queued or running
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
