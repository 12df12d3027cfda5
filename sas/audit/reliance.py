"""The verdict from group labels: is accuracy higher on aligned samples than on conflicting samples?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.stats.contingency import association, chi2_contingency

from sas.audit.contrasts import GroupOutcomes, average_estimates, remove_main_effects
from sas.audit.dataset import EmbeddingDataset, count_groups
from sas.errors import format_truncated_list
from sas.evaluation.estimates import Estimate

# Any nonzero association is significant in a large sample, so it must also have a minimum effect size.
MIN_CRAMERS_V = 0.1
ASSOCIATION_SIGNIFICANCE_LEVEL = 0.01
CROSS_FIT_REPEAT_COUNT = 10
VALUE_EFFECT_CONFIDENCE = 0.90  # two-sided, so each one-sided test has the level 5%
MAX_VALUE_EFFECT_COUNT = 20  # the most frequent values, whose individual effects are estimated
NO_GROUPS_REASON = "No sample has a group, so reliance on an attribute cannot be tested."

Verdict = Literal["detected", "not_detected", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Reliance:
    """A verdict and its evidence."""

    verdict: Verdict = "unknown"
    reason: str
    evidence: Literal["groups", "background_swap"] | None = None
    sample_count: int = 0  # the samples on which `reliance` is measured
    reliance: float | None = None  # aligned accuracy minus conflicting accuracy, as a fraction
    interval: tuple[float, float] | None = None  # 95% confidence interval of `reliance`
    cramers_v: float | None = None  # of class and attribute in the training data
    association_p: float | None = None
    associated: bool | None = None
    aligned: dict[str, str] = field(default_factory=dict)  # each class's aligned attribute value
    hard_values: tuple[str, ...] = ()  # values on which every class has a lower accuracy


def count_outcomes(dataset: EmbeddingDataset, correct_mask: np.ndarray, shape: tuple[int, int]) -> GroupOutcomes:
    """Count the samples and the correct predictions of each group. `shape` is (class_count, value_count)."""
    return GroupOutcomes(count_groups(dataset, shape), count_groups(dataset, shape, correct_mask))


def format_estimate(estimate: Estimate) -> str:
    low, high = estimate.get_interval()
    return f"{100 * estimate.value:.1f} points (95% interval {100 * low:.1f} to {100 * high:.1f})"


def get_verdict(estimate: Estimate, threshold: float) -> Verdict:
    """Compare a reliance estimate and its 95% interval with `threshold`."""
    low, high = estimate.get_interval()
    if estimate.value >= threshold and low > 0:
        return "detected"
    return "not_detected" if high < threshold else "unknown"


def get_untestable_reason(counts: np.ndarray, class_names: Sequence[str], value_names: Sequence[str]) -> str | None:
    """Explain why the held-out group sizes `counts` allow no verdict, or return None if they may."""
    if not value_names:
        return NO_GROUPS_REASON
    if len(value_names) == 1:
        return f"All groups are '{value_names[0]}', so there is nothing to compare. Add samples with another value."
    is_present = counts > 0
    if is_present.any(1).sum() < 2:
        names = format_truncated_list(
            [f"'{class_names[label]}'" for label in np.flatnonzero(~is_present.any(1)).tolist()]
        )
        return f"A verdict requires held-out samples with a group in two classes, and there are none in {names}."
    if is_present.sum(1).max() == 1:
        return (
            "Within each class, all held-out samples have the same attribute value, so there are no conflicting "
            f"samples. {_describe_empty_groups(counts, class_names, value_names)}"
        )
    if is_present.sum(0).max() == 1:
        return "No value occurs in two classes. A group must name the attribute alone, not the class as well."
    return None


def estimate_reliance(
    train_counts: np.ndarray,
    outcomes: GroupOutcomes,
    class_names: Sequence[str],
    value_names: Sequence[str],
    threshold: float = 0.10,
    seed: int = 0,
) -> Reliance:
    """Test whether a model relies on the attribute.

    If class and attribute are associated in training, that association gives each class's aligned value. Otherwise the
    model's own errors give it, by cross-fitting: one half of `outcomes` selects the values and the other measures.

    Args:
        train_counts: The training group sizes, shape (class_count, value_count).
        outcomes: The model's results on samples that it was not trained on.
        class_names: One name per class index.
        value_names: One name per attribute value index.
        threshold: The minimum reliance that counts as a shortcut.
        seed: Seeds the cross-fitting.
    """
    if reason := get_untestable_reason(outcomes.counts, class_names, value_names):
        return Reliance(reason=reason)
    cramers_v, p_value = _compute_association(train_counts)
    is_associated = cramers_v >= MIN_CRAMERS_V and p_value < ASSOCIATION_SIGNIFICANCE_LEVEL
    value_effects = _estimate_value_effects(outcomes, seed)
    hard_values = [value for value, (_, high) in value_effects.items() if high < 0]
    result = Reliance(
        reason="",
        evidence="groups",
        sample_count=int(outcomes.counts.sum()),
        cramers_v=cramers_v,
        association_p=p_value,
        associated=is_associated,
        hard_values=tuple(value_names[value] for value in hard_values),
    )
    hard_names = format_truncated_list([f"'{name}'" for name in result.hard_values])
    remark = f" The classes are all less accurate on {hard_names}: a hard subgroup." if hard_values else ""

    if is_associated:
        aligned_values = (train_counts / np.maximum(train_counts.sum(0), 1)).argmax(1)  # argmax of P(a | y) / P(a)
        estimate = outcomes.estimate_alignment_effect(aligned_values)
    else:
        # Classes lose unequal amounts on a hard value, and a selection by errors would mistake that for alignment.
        if hard_values:
            outcomes = outcomes.drop_values(hard_values)
            if outcomes.counts.any(0).sum() < 2:
                reason = f"The training data does not associate the attribute with the class.{remark}"
                return replace(result, verdict="not_detected", reason=reason)
            value_effects = _estimate_value_effects(outcomes, seed)
        aligned_values = _compute_interactions(outcomes).argmax(1)
        estimate = _cross_fit(
            outcomes, lambda interactions, half: half.estimate_alignment_effect(interactions.argmax(1)), seed
        )
    if estimate is None:
        reason = "The held-out groups cannot distinguish a shortcut from a value that is hard for every class."
        return replace(result, reason=f"{reason} {_describe_empty_groups(outcomes.counts, class_names, value_names)}")

    aligned = {name: value_names[value] for name, value in zip(class_names, aligned_values, strict=True)}
    result = replace(result, reliance=estimate.value, interval=estimate.get_interval(), aligned=aligned)
    summary = f"Accuracy on aligned samples exceeds that on conflicting samples by {format_estimate(estimate)}"
    limit = f"{100 * threshold:g} points"
    verdict = get_verdict(estimate, threshold)
    if verdict == "not_detected":
        return replace(result, verdict=verdict, reason=f"{summary}, which is below {limit}.{remark}")
    if verdict == "unknown":
        advice = _describe_smallest_group(outcomes.counts, class_names, value_names)
        return replace(result, reason=f"{summary}, which neither shows nor rules out {limit}. {advice}{remark}")
    pairs = format_truncated_list([f"'{name}' with '{value}'" for name, value in aligned.items()], 3)
    if is_associated:
        origin = "The training data has that association too."
    elif sum(low > 0 for low, _ in value_effects.values()) >= 2:
        origin = "The training data has no such association, so the bias probably comes from the pretrained model."
    else:
        return replace(result, reason=f"{summary}, but only some classes gain, as with a hard subgroup.")
    return replace(result, verdict=verdict, reason=f"The model associates {pairs}. {summary}. {origin}")


def _compute_association(counts: np.ndarray) -> tuple[float, float]:
    """Compute Cramér's V and the chi-square p-value of a contingency table."""
    counts = counts[counts.any(1)][:, counts.any(0)].astype(int)
    if min(counts.shape) < 2:
        return 0.0, 1.0
    return float(association(counts)), float(chi2_contingency(counts, correction=False).pvalue)


def _compute_interactions(outcomes: GroupOutcomes) -> np.ndarray:
    """Score each group's accuracy beyond its class and value terms. An empty group scores -inf."""
    weights = outcomes.weights
    return np.where(weights > 0, np.sqrt(weights) * remove_main_effects(outcomes.accuracies, weights), -np.inf)


def _cross_fit(
    outcomes: GroupOutcomes, measure: Callable[[np.ndarray, GroupOutcomes], Estimate | None], seed: int
) -> Estimate | None:
    """Average `measure(interactions of one half, other half)` over random halvings, in both directions."""
    rng = np.random.default_rng(seed)
    estimates: list[Estimate | None] = []
    for _ in range(CROSS_FIT_REPEAT_COUNT):
        first, second = outcomes.split_in_half(rng)
        estimates += [measure(_compute_interactions(first), second), measure(_compute_interactions(second), first)]
    valid_estimates = [estimate for estimate in estimates if estimate is not None]
    return average_estimates(valid_estimates) if valid_estimates else None


def _estimate_value_effects(outcomes: GroupOutcomes, seed: int) -> dict[int, tuple[float, float]]:
    """Return, by value index, an interval of the accuracy gain on that value for the classes that it suits best.

    An interval below 0 identifies a hard value. A shortcut gives at least two intervals above 0.
    """

    def measure_value(value: int, interactions: np.ndarray, half: GroupOutcomes) -> Estimate | None:
        return half.estimate_value_effect(value, interactions[:, value] >= 0)

    values = np.sort(np.argsort(-outcomes.counts.sum(0), kind="stable")[:MAX_VALUE_EFFECT_COUNT]).tolist()
    estimates = {value: _cross_fit(outcomes, partial(measure_value, value), seed) for value in values}
    return {value: estimate.get_interval(VALUE_EFFECT_CONFIDENCE) for value, estimate in estimates.items() if estimate}


def _describe_empty_groups(counts: np.ndarray, class_names: Sequence[str], value_names: Sequence[str]) -> str:
    names = [f"({class_names[label]}, {value_names[value]})" for label, value in np.argwhere(counts == 0).tolist()]
    if not names:
        return _describe_smallest_group(counts, class_names, value_names)
    return f"Label samples of these (class, value) pairs: {format_truncated_list(names)}."


def _describe_smallest_group(counts: np.ndarray, class_names: Sequence[str], value_names: Sequence[str]) -> str:
    label, value = divmod(int(np.where(counts > 0, counts, np.inf).argmin()), len(value_names))
    return (
        f"Label more samples: the smallest group, ({class_names[label]}, {value_names[value]}), "
        f"has {counts[label, value]:.0f}."
    )
