"""Measure the false-alarm rate, the power and the `unknown` rate of the verdict on seeded Gaussian cases.

    python scripts/audit_calibration.py

A shortcut's cost is the ERM head's aligned accuracy minus its conflicting accuracy, on 20,000 new samples. A case whose
shortcut costs less than 20 points is drawn again.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from tabulate import tabulate

from sas.audit.archive import parse_arrays
from sas.audit.config import AuditConfig, PseudoLabelConfig
from sas.audit.dataset import UNKNOWN, EmbeddingDataset, compute_group_means
from sas.audit.linear_probe import HeadTrainConfig, fit_head, standardize_features
from sas.audit.runner import AuditRunner
from sas.audit.ssa import SSAConfig, SSADetector
from sas.testing.synthetic import GaussianCase

MIN_COST = 0.20
LABELED_SAMPLES_PER_GROUP = 300
VERDICTS = ("detected", "not_detected", "unknown")


@dataclass(frozen=True)
class Family:
    """Cases of one distribution.

    With `labeled_fraction`, `sas audit` gets one unsplit table in which that fraction of the groups is known. Without,
    `SSADetector` gets unlabeled training samples and a separate labeled set with independent attributes.
    """

    case: GaussianCase
    sample_count: int = 4800
    labeled_fraction: float | None = None
    # If true, the cases without a shortcut also associate attribute and class, but the embeddings omit the attribute.
    has_associated_null: bool = False


def build_zipf_case(class_count: int, value_count: int) -> GaussianCase:
    """Build a case in which the probability of the k-th class is proportional to 1 / k."""
    weights = 1 / np.arange(1, class_count + 1)
    return GaussianCase(class_probabilities=tuple(weights / weights.sum()), value_count=value_count)


def add_hard_value(case: GaussianCase) -> GaussianCase:
    return replace(case, class_separation=3.5, hard_separation=0.7)


IMBALANCED = GaussianCase(class_probabilities=(0.77, 0.23), unit_length=True)
FAMILIES = {
    "2 classes, 2 values": Family(GaussianCase()),
    "2 classes 77:23, unit length": Family(IMBALANCED),
    "2 classes, a hard value": Family(add_hard_value(GaussianCase())),
    "2 classes 77:23, a hard value": Family(add_hard_value(IMBALANCED)),
    "3 classes, 3 values, a hard value": Family(
        add_hard_value(GaussianCase(class_probabilities=(1 / 3,) * 3, value_count=3))
    ),
    "5 unequal classes, 2 values, a hard value": Family(
        add_hard_value(GaussianCase(class_probabilities=(0.3, 0.25, 0.2, 0.15, 0.1)))
    ),
    "4 classes, 4 values": Family(GaussianCase(class_probabilities=(0.25,) * 4, value_count=4, rotate=True)),
    "3 Zipf classes, 3 values, 30% of 12,000 labeled": Family(build_zipf_case(3, 3), 12_000, 0.3),
    "10 Zipf classes, 3 values, a hard value, 30% of 12,000": Family(
        add_hard_value(build_zipf_case(10, 3)), 12_000, 0.3
    ),
    "20 Zipf classes, 4 values, 20% of 12,000": Family(build_zipf_case(20, 4), 12_000, 0.2),
    "6 Zipf classes, 2 values, 10% of 12,000": Family(build_zipf_case(6, 2), 12_000, 0.1),
    "5 Zipf classes, 3 values, associated null, 30% of 12,000": Family(build_zipf_case(5, 3), 12_000, 0.3, True),
}


def measure_cost(case: GaussianCase, train: EmbeddingDataset, rng: np.random.Generator, seed: int) -> float:
    """Measure the shortcut's cost for an ERM head that is trained on `train`."""
    _, (train, test) = standardize_features(train, case.sample_dataset(20_000, rng, is_training=False))
    head = fit_head(train, HeadTrainConfig(class_count=len(case.class_probabilities), seed=seed))
    correct_mask = test.get_correct_mask(head)
    aligned_mask = test.attributes == test.labels % case.value_count
    aligned, conflicting = (
        compute_group_means(test.labels[mask], correct_mask[mask]) for mask in (aligned_mask, ~aligned_mask)
    )
    return float(np.mean(aligned - conflicting))


def run_case(
    family: Family, has_shortcut: bool, rng: np.random.Generator, config: SSAConfig
) -> tuple[str | None, float]:
    """Return the verdict and the cost. The verdict is None for a shortcut that costs less than `MIN_COST`."""
    case = family.case
    if has_shortcut:
        case = replace(case, agreement=rng.uniform(0.6, 0.98))
    elif family.has_associated_null:
        case = replace(case, agreement=rng.uniform(0.6, 0.98), attribute_separation=0)
    train = case.sample_dataset(family.sample_count, rng, is_training=True)
    cost = measure_cost(case, train, rng, config.seed) if has_shortcut else 0.0
    if has_shortcut and cost < MIN_COST:
        return None, cost
    if family.labeled_fraction is None:
        labeled_count = LABELED_SAMPLES_PER_GROUP * len(case.class_probabilities) * case.value_count
        labeled = case.sample_dataset(labeled_count, rng, is_training=False)
        detector = SSADetector(config)
        detector.fit(train.features, train.labels, labeled.features, labeled.labels, labeled.attributes)
        return detector.reliance_.verdict, cost
    groups = np.where(rng.random(len(train)) < family.labeled_fraction, train.attributes, UNKNOWN)
    inputs = parse_arrays({"embeddings": train.features, "labels": train.labels, "groups": groups}, "case")
    runner = AuditRunner(inputs, AuditConfig(seed=config.seed, ssa=PseudoLabelConfig(T=config.T)))
    return runner.estimate_reliance().verdict, cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=15, help="per family, with and without a shortcut")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=SSAConfig().T, help="SSA's T")
    arguments = parser.parse_args()
    total_counts: Counter[tuple[bool, str]] = Counter()

    def format_counts(counts: Counter[tuple[bool, str]], has_shortcut: bool) -> str:
        return " / ".join(str(counts[has_shortcut, verdict]) for verdict in VERDICTS)

    rows = []
    for family_index, (name, family) in enumerate(FAMILIES.items()):
        counts: Counter[tuple[bool, str]] = Counter()
        costs: dict[bool, list[float]] = {False: [], True: []}
        for has_shortcut in costs:
            seed = arguments.first_seed
            while len(costs[has_shortcut]) < arguments.cases:
                rng = np.random.default_rng([seed, family_index, has_shortcut])
                verdict, cost = run_case(family, has_shortcut, rng, SSAConfig(seed=seed, T=arguments.steps))
                seed += 1
                if verdict:
                    counts[has_shortcut, verdict] += 1
                    costs[has_shortcut].append(100 * cost)
        total_counts += counts
        cost_range = f"{min(costs[True]):.0f} to {max(costs[True]):.0f}"
        rows.append([name, format_counts(counts, False), format_counts(counts, True), cost_range])
    rows.append(["**All**", format_counts(total_counts, False), format_counts(total_counts, True), ""])
    print("Counts are detected / not detected / unknown.\n")
    print(tabulate(rows, ["Family", "No shortcut", "Shortcut", "Its cost, points"], tablefmt="github"))


if __name__ == "__main__":
    main()
