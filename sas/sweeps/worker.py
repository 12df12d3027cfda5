"""A subprocess that runs a sweep's jobs one after another, and keeps its libraries and backbone loaded."""

import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING

from sas.errors import SasError, get_error_summary
from sas.sweeps.config import Job
from sas.utils.progress import enable_console_logging, logger

if TYPE_CHECKING:
    from sas.sweeps.directory import SweepDirectory

EXIT_TIMEOUT_SECONDS = 10


class Worker:
    """The parent's handle on a worker process. The process starts with the first job, and again after a failure.

    Args:
        sweep_path: The sweep directory.
        environment: Variables to add to the process's environment.
        blocked_signals: Signals that the process and its children do not receive.
    """

    def __init__(
        self, sweep_path: Path, environment: Mapping[str, str], blocked_signals: Collection[signal.Signals] = ()
    ) -> None:
        self.sweep_path = sweep_path.absolute()
        self.environment = environment
        self.blocked_signals = blocked_signals
        self._process: subprocess.Popen[bytes] | None = None

    def run_job(self, job: Job, log_path: Path) -> str | None:
        """Run `job`, append its output to `log_path`, and return the cause of its failure, or None if it succeeds."""
        process = self._process or self._start_process(log_path)
        try:
            self._connection.send((job, log_path))
            cause = self._connection.recv()
        except EOFError, ConnectionError:
            cause = f"the worker exited with status {process.wait()}"
        except BaseException:
            self.kill()
            raise
        if cause is None:
            return None
        self.close()  # a CUDA error leaves the process unusable
        return f"{cause}; see {log_path}"

    def close(self) -> None:
        """Let an idle process exit."""
        if process := self._process:
            self._connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_TIMEOUT_SECONDS)
            self.kill()

    def kill(self) -> None:
        """End the process at once. Its job resumes from its last checkpoint when it is run again."""
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    def _start_process(self, log_path: Path) -> subprocess.Popen[bytes]:
        self._connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.blocked_signals)  # the child inherits the mask
        try:
            with child_connection, log_path.open("ab") as log_file:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-m", __name__, self.sweep_path, str(descriptor)],
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    env={**os.environ, **self.environment},
                    pass_fds=[descriptor],
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        return self._process


def build_cpu_environment(cpu_count: int) -> dict[str, str]:
    """Return the variables that limit a worker's threads and data loader to `cpu_count`, unless the user set them."""
    return {name: os.environ.get(name, str(max(1, cpu_count))) for name in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT")}


def execute_job(directory: SweepDirectory, job: Job) -> str | None:
    """Run `job` in this process, and return the cause of its failure, or None if it succeeds."""
    from sas.pipeline.run import run_pipeline

    try:
        context = directory.open_run(job)
        run_pipeline(context)
    except Exception as error:  # a user's method can raise anything
        logger.error(str(error) if isinstance(error, SasError) else traceback.format_exc())
        return get_error_summary(error)
    logger.info(f"Report: {context.directory.report_path}")
    return None


def serve_jobs(sweep_path: Path, connection: Connection) -> None:
    """Run the jobs that arrive on `connection` until it closes, which it also does if the parent dies."""
    import torch

    from sas.sweeps.directory import SweepDirectory

    enable_console_logging()
    gc.freeze()  # later collections skip the libraries' objects
    directory = SweepDirectory(sweep_path)
    with suppress(EOFError, ConnectionError):
        while True:
            job, log_path = connection.recv()
            with log_path.open("ab") as log_file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log_file.fileno(), stream.fileno())
            logger.info(f"Worker {os.getpid()}: {job.name}")
            cause = execute_job(directory, job)
            # Other workers may share the GPU, so return the memory of this job's models.
            gc.collect()
            if cause is None:
                torch.cuda.empty_cache()
            connection.send(cause)


if __name__ == "__main__":
    serve_jobs(Path(sys.argv[1]), Connection(int(sys.argv[2])))
