"""Interleaved timing, so that background load affects all candidates alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch


@dataclass(frozen=True)
class Timings:
    seconds: list[float]  # of each round

    @property
    def median(self) -> float:
        return median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median:.3g} s" if self.median < 100 else f"{self.median:,.0f} s"

    def format_ratio(self, other: Timings) -> str:
        """Format the median and range of the per-round ratios `self / other`."""
        ratios = [numerator / denominator for numerator, denominator in zip(self.seconds, other.seconds, strict=True)]
        return f"{median(ratios):.2f}x" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the mean wall-clock seconds of `repeat_count` calls."""
    _synchronize_device()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    _synchronize_device()
    return (time.perf_counter() - start_time) / repeat_count


def time_interleaved(
    candidates: Mapping[str, tuple[Callable[[], object], int]], round_count: int, warmup_count: int = 0
) -> dict[str, Timings]:
    """Time `candidates`, each a function and its calls per round, in turn for `round_count` rounds.

    Up to `warmup_count` untimed calls precede each turn. They drain a loader's prefetched batches and reallocate
    the memory that was freed during the other turns.
    """

    def time_turn(function: Callable[[], object], repeat_count: int) -> float:
        for _ in range(min(warmup_count, repeat_count)):
            function()
        return measure_seconds(function, repeat_count)

    round_seconds = [
        {name: time_turn(*candidate) for name, candidate in candidates.items()} for _ in range(round_count)
    ]
    return {name: Timings([seconds[name] for seconds in round_seconds]) for name in candidates}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
