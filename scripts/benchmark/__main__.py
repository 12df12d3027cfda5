"""Measure speed as ratios between interleaved candidates. Run on an otherwise idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from scripts.benchmark import commands, cpu_usage, growth, host_time, memory, models, overlap, trainers
from scripts.benchmark.inputs import BenchmarkInputs

BENCHMARKS = {
    "steps": trainers.benchmark_steps,
    "host-time": host_time.benchmark_host_time,
    "views": trainers.benchmark_cached_views,
    "view-accuracy": trainers.compare_view_accuracy,
    "embedding": models.benchmark_embedding,
    "int8-accuracy": models.compare_int8_accuracy,
    "overlap": overlap.benchmark_overlap,
    "probing": models.benchmark_probing,
    "memory": memory.benchmark_memory,
    "growth": growth.benchmark_growth,
    "class-growth": cpu_usage.benchmark_class_growth,
    "contention": cpu_usage.benchmark_contention,
    "rerun": commands.benchmark_rerun,
    "commands": commands.benchmark_commands,
}
ACCURACY_BENCHMARKS = {"view-accuracy", "int8-accuracy"}  # they measure no time, so they may use the user's cache


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", help="for steps, host-time, memory and rerun")
    parser.add_argument("--compile", action="store_true", help="for steps: set train.compile=true")
    parser.add_argument("--data", type=Path, help="a dataset for *-accuracy, or for rerun in place of the demo's")
    parser.add_argument("--random-weights", action="store_true", help="for embedding, where there is no download")
    arguments = parser.parse_args()
    if ACCURACY_BENCHMARKS.intersection(arguments.benchmarks) and not arguments.data:
        parser.error("view-accuracy and int8-accuracy need --data")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, torch {torch.__version__}\n| Work | Baseline | Its time | Ours | Ratio |")
    with tempfile.TemporaryDirectory() as directory:
        inputs = BenchmarkInputs(Path(directory))
        for name in arguments.benchmarks:
            if name not in ACCURACY_BENCHMARKS:
                os.environ["SAS_CACHE_DIR"] = tempfile.mkdtemp(dir=directory)
            BENCHMARKS[name](inputs, arguments)


if __name__ == "__main__":
    main()
