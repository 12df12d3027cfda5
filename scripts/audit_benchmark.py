"""Measure the time of SSA on 5,000 x 768 embeddings, and the time and peak memory of `sas audit` on 100,000 x 768.

python scripts/audit_benchmark.py
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sas.audit.ssa import SSADetector
from sas.testing.synthetic import GaussianCase

CASE = GaussianCase(agreement=0.95, dimension=768, rotate=True)


def time_ssa(repeat_count: int) -> None:
    rng = np.random.default_rng(0)
    train = CASE.sample_dataset(4000, rng, is_training=True)
    labeled = CASE.sample_dataset(1000, rng, is_training=False)
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        detector = SSADetector().fit(train.features, train.labels, labeled.features, labeled.labels, labeled.attributes)
        durations.append(time.perf_counter() - start_time)
    accuracy = np.mean(detector.pseudo_attributes_ == train.attributes)
    print(
        f"SSA: median {np.median(durations):.2f} s of {repeat_count} runs, pseudo-label accuracy {accuracy:.1%}, "
        f"{detector.reliance_.verdict}"
    )


def time_audit(sample_count: int) -> None:
    """Time the whole command. Every sample has a group, so all embedding-level methods run."""
    with tempfile.TemporaryDirectory() as directory:
        archive_path = Path(directory, "arrays.npz")
        output_directory = Path(directory, "audit")
        dataset = CASE.sample_dataset(sample_count, np.random.default_rng(0), is_training=True)
        np.savez(archive_path, embeddings=dataset.features, labels=dataset.labels, groups=dataset.attributes)
        del dataset
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sas", "audit", archive_path, "--out", output_directory], check=True)
        duration = time.perf_counter() - start_time
        results = json.loads((output_directory / "audit.json").read_bytes())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(
        f"Audit of {sample_count} samples: {duration:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), "
        f"{peak_gigabytes:.2f} GB, {len(results['detectors'])} detectors, {len(results['mitigations'])} mitigations, "
        f"{results['verdict']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="runs of SSA; 0 skips it")
    parser.add_argument("--rows", type=int, default=100_000, help="samples in the audit; 0 skips it")
    arguments = parser.parse_args()
    if arguments.repeats:
        time_ssa(arguments.repeats)
    if arguments.rows:
        time_audit(arguments.rows)


if __name__ == "__main__":
    main()
