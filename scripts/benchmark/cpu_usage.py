"""CPU seconds of whole commands. Unlike wall-clock time, they are comparable on a busy machine."""

import os
import resource
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from sas.config import ModelVariant
from sas.runs.directory import RunDirectory
from scripts.benchmark.commands import time_command, write_tiny_run_inputs
from scripts.benchmark.inputs import BenchmarkInputs
from scripts.benchmark.timing import print_row

IMAGES_PER_CLASS = 20  # 16 shots and 4 test images
LIBRARY_SPIN_SETTINGS = {"GOMP_SPINCOUNT": "300000", "OPENBLAS_THREAD_TIMEOUT": "26"}


def measure_child_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the user and system time of the child processes that `function` waits for."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    function()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def benchmark_class_growth(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Measure `sas run` with tiny models at `--classes` and ten times as many: from an empty cache, and finished.

    CoOp's training is quadratic in the class count: it runs a minimum number of epochs, and each step encodes every
    class. Its steps and its wall-clock time are therefore listed too.
    """
    print_row("Classes", "First run", "The finished run again", "Training steps", "Training time")
    for class_count in (arguments.classes, 10 * arguments.classes):
        directory = inputs.directory / f"classes-{class_count}"
        data, overrides = write_tiny_run_inputs(directory, class_count, IMAGES_PER_CLASS)
        os.environ["SAS_CACHE_DIR"] = tempfile.mkdtemp(dir=inputs.directory)
        run_command = partial(time_command, "run", data, "--out", directory / "run", *overrides)
        cpu_times = [f"{measure_child_cpu_seconds(run_command):.0f} CPU s" for _ in range(2)]
        results = RunDirectory(directory / "run").read_results()
        training_time = f"{results.training_seconds[ModelVariant.BASELINE]:.0f} s"
        print_row(f"{class_count:,}", *cpu_times, f"{results.config.train.max_steps:,}", training_time)


def benchmark_contention(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Measure one and two concurrent runs that each use all CPUs, with the libraries' spin settings and with ours."""
    data, overrides = write_tiny_run_inputs(inputs.directory / "contention", 10, IMAGES_PER_CLASS)

    def time_run(environment: dict[str, str]) -> float:
        directory = Path(tempfile.mkdtemp(dir=inputs.directory))
        environment = environment | {"SAS_CACHE_DIR": str(directory / "cache")}
        return time_command("run", data, "--out", directory / "run", *overrides, environment=environment)

    def time_concurrent_runs(environments: list[dict[str, str]], wall_seconds: list[float]) -> None:
        with ThreadPoolExecutor(len(environments)) as executor:
            wall_seconds.extend(executor.map(time_run, environments))

    print_row("Spin settings", "Concurrent runs", "CPU time per run", "Wall-clock time")
    for _ in range(arguments.rounds):
        for process_count in (1, 2):
            for title, environment in [("The libraries'", LIBRARY_SPIN_SETTINGS), ("Ours", {})]:
                wall_seconds: list[float] = []
                run_commands = partial(time_concurrent_runs, [environment] * process_count, wall_seconds)
                cpu_seconds = measure_child_cpu_seconds(run_commands) / process_count
                print_row(title, process_count, f"{cpu_seconds:.1f} s", f"{max(wall_seconds):.1f} s")
