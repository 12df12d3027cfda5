"""Differences of accuracies, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

# The two backgrounds of a swapped foreground: one from its class, and one from another class.
ALIGNED = 0
CONFLICTING = 1


@dataclass(frozen=True)
class Estimate:
    """An estimated difference of accuracies, as a fraction."""

    value: float
    standard_error: float
    continuity_correction: float = 0.0

    def get_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the two-sided normal interval, limited to the possible range [-1, 1]."""
        half_width = (
            float(scipy.stats.norm.isf((1 - confidence) / 2)) * self.standard_error + self.continuity_correction
        )
        return max(self.value - half_width, -1.0), min(self.value + half_width, 1.0)


def compute_balancing_weights(ids: np.ndarray) -> np.ndarray:
    """Compute sample weights that sum to 1 and give each id the same total weight."""
    weights = 1 / np.bincount(ids)[ids]
    return weights / weights.sum()


def estimate_swap_effect(correct_masks: np.ndarray, labels: np.ndarray, background_indices: np.ndarray) -> Estimate:
    """Estimate aligned minus conflicting accuracy, with equal class weights so that a hard background cancels.

    Args:
        correct_masks: The model's correctness on each composite, shape (2, foreground_count).
        labels: Class indices, shape (foreground_count,).
        background_indices: Shape (2, foreground_count). Backgrounds repeat, so the variance is clustered by both.
    """
    differences = correct_masks[ALIGNED].astype(float) - correct_masks[CONFLICTING]
    return _estimate_mean_difference(differences, compute_balancing_weights(labels), list(background_indices))


def estimate_paired_gain(baseline_correct: np.ndarray, shielded_correct: np.ndarray) -> Estimate:
    """Estimate shielded minus baseline accuracy from two Boolean masks over the same samples."""
    sample_count = len(baseline_correct)
    differences = shielded_correct.astype(float) - baseline_correct
    estimate = _estimate_mean_difference(differences, np.full(sample_count, 1 / sample_count))
    return replace(estimate, continuity_correction=1 / sample_count)


def compute_worst_group_gain_interval(
    baseline_correct: Sequence[np.ndarray], shielded_correct: Sequence[np.ndarray]
) -> tuple[float, float]:
    """Return a 95% interval for shielded minus baseline worst-group accuracy, given each group's correctness masks.

    The models' worst groups may differ. The lower limit is the lowest of any shielded group against the baseline's
    worst group, and the upper limit is the highest of the shielded model's worst group against any baseline group.
    """

    def compute_interval(baseline_index: int, shielded_index: int) -> tuple[float, float]:
        masks = baseline_correct[baseline_index], shielded_correct[shielded_index]
        estimate = estimate_paired_gain if baseline_index == shielded_index else _estimate_unpaired_gain
        return estimate(*masks).get_interval()

    indices = range(len(baseline_correct))
    baseline_worst_index = min(indices, key=lambda index: baseline_correct[index].mean())
    shielded_worst_index = min(indices, key=lambda index: shielded_correct[index].mean())
    return (
        min(compute_interval(baseline_worst_index, index)[0] for index in indices),
        max(compute_interval(index, shielded_worst_index)[1] for index in indices),
    )


def _estimate_unpaired_gain(baseline_correct: np.ndarray, shielded_correct: np.ndarray) -> Estimate:
    counts = np.array([len(baseline_correct), len(shielded_correct)])
    # Without smoothing, a small group that has no errors would have no variance.
    rates = (np.array([baseline_correct.sum(), shielded_correct.sum()]) + 1) / (counts + 2)
    return Estimate(
        float(shielded_correct.mean() - baseline_correct.mean()),
        float(np.sqrt((rates * (1 - rates) / counts).sum())),
        float((1 / counts).sum() / 2),
    )


def _estimate_mean_difference(
    differences: np.ndarray, weights: np.ndarray, cluster_ids: Sequence[np.ndarray] = ()
) -> Estimate:
    """Estimate the weighted mean of paired `differences`, with a variance that is clustered by up to two id arrays."""
    mean = float(weights @ differences)
    residuals = weights * (differences - mean)
    variances = [np.square(np.bincount(ids, residuals)).sum() for ids in cluster_ids]
    paired_variance = np.square(residuals).sum()
    variance = max(sum(variances) - paired_variance, *variances, paired_variance)
    # One discordant pseudo-pair in each direction, or a few identical outcomes would have no variance.
    return Estimate(mean, float(np.sqrt(variance + 2 * weights.max() ** 2)))
