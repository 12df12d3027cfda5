"""The rows of a sweep's table, and their statistics over seeds and datasets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, harmonic_mean, pstdev
from typing import NamedTuple

from sas.report.summary import METRIC_TITLES

AVERAGE_DATASET = "Average"
# A metric key is a field of a model's metrics in results.json, `splits.NAME` for the accuracy on one evaluation split,
# or `training_seconds`.
SPLIT_PREFIX = "splits."
BASE_METRIC = "splits.base"
NEW_METRIC = "splits.new"
HARMONIC_MEAN_METRIC = "harmonic_mean"
TRAINING_TIME_METRIC = "training_seconds"


class MetricPair(NamedTuple):
    baseline: float
    shielded: float


class PublishedPair(NamedTuple):
    baseline: float | None = None
    shielded: float | None = None


@dataclass(frozen=True, kw_only=True)
class ResultRow:
    """One metric of one cell (variant, method and dataset), over seeds."""

    variant: str
    method: str
    dataset: str
    metric: str = ""  # empty if the cell has no current result
    shield: str = ""  # the shield's active components
    values_by_seed: dict[int, MetricPair] = field(default_factory=dict)
    missing_count: int = 0
    stale_count: int = 0
    published: PublishedPair = field(default_factory=PublishedPair)
    means_override: MetricPair | None = None  # for a metric that is not averaged over seeds

    @property
    def means(self) -> MetricPair:
        return self.means_override or _average_pairs(list(self.values_by_seed.values()))

    @property
    def mean_and_std(self) -> list[tuple[float, float]]:
        """The mean and population standard deviation of the baseline, the shielded model and the paired gain."""
        pairs = self.values_by_seed.values()
        if not pairs:
            return []
        baseline_mean, shielded_mean = self.means
        return [
            (baseline_mean, pstdev(pair.baseline for pair in pairs)),
            (shielded_mean, pstdev(pair.shielded for pair in pairs)),
            (shielded_mean - baseline_mean, pstdev(pair.shielded - pair.baseline for pair in pairs)),
        ]


@dataclass(frozen=True)
class ResultTable:
    title: str
    rows: list[ResultRow]
    setup_notes: list[str] = field(default_factory=list)  # the backbone, shots and schedule, without local paths
    warnings: list[str] = field(default_factory=list)


def get_metric_title(metric: str) -> str:
    """Return the display title of a metric key."""
    if metric.startswith(SPLIT_PREFIX):
        split_name = metric.removeprefix(SPLIT_PREFIX)
        return split_name[0].upper() + split_name[1:]
    return (METRIC_TITLES | {TRAINING_TIME_METRIC: "Training seconds", "": ""})[metric]


def compute_average_row(rows: Sequence[ResultRow]) -> ResultRow:
    """Average one metric's rows over datasets, for the seeds that every dataset has."""
    common_seeds = [seed for seed in rows[0].values_by_seed if all(seed in row.values_by_seed for row in rows)]
    return replace(
        rows[0],
        dataset=AVERAGE_DATASET,
        shield=" / ".join(sorted({name for row in rows for name in row.shield.split(" / ")})),
        values_by_seed={seed: _average_pairs([row.values_by_seed[seed] for row in rows]) for seed in common_seeds},
        missing_count=sum(row.missing_count for row in rows),
        stale_count=sum(row.stale_count for row in rows),
    )


def compute_harmonic_mean_row(base_row: ResultRow, new_row: ResultRow) -> ResultRow:
    """Compute the harmonic mean of the two rows' means, as published tables do. The spread is that of the seeds."""

    def combine_pairs(base: MetricPair, new: MetricPair) -> MetricPair:
        return MetricPair(*(float(harmonic_mean(accuracies)) for accuracies in zip(base, new, strict=True)))

    values_by_seed = {
        seed: combine_pairs(pair, new_row.values_by_seed[seed]) for seed, pair in base_row.values_by_seed.items()
    }
    return replace(
        base_row,
        metric=HARMONIC_MEAN_METRIC,
        values_by_seed=values_by_seed,
        means_override=combine_pairs(base_row.means, new_row.means) if values_by_seed else None,
    )


def _average_pairs(pairs: Sequence[MetricPair]) -> MetricPair:
    return MetricPair(fmean(pair.baseline for pair in pairs), fmean(pair.shielded for pair in pairs))
