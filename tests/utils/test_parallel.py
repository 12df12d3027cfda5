import os

import pytest

from sas.utils.parallel import get_allowed_cpu_count, map_in_threads


@pytest.fixture(autouse=True)
def restrict_affinity_to_8_of_64_cpus(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


@pytest.mark.parametrize(
    ("environment", "expected_count"),
    [
        ({}, 8),
        ({"SLURM_CPUS_PER_TASK": "3"}, 3),
        ({"SLURM_CPUS_PER_TASK": "32"}, 8),
        ({"SLURM_CPUS_PER_TASK": "4", "LOCAL_WORLD_SIZE": "2"}, 2),
        ({"LOCAL_WORLD_SIZE": "16"}, 1),
    ],
)
def test_get_allowed_cpu_count_respects_affinity_slurm_and_local_ranks(environment, expected_count, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_allowed_cpu_count() == expected_count


def test_map_in_threads_preserves_order_and_bounds_prefetching():
    items = iter(range(1000))
    results = map_in_threads(str, items, prefetch_count=10)
    assert [next(results) for _ in range(3)] == ["0", "1", "2"]
    assert next(items) == 3 + 10 + 2 * 8
