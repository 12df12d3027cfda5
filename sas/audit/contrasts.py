"""Linear contrasts of group accuracies, with confidence intervals. Tables have shape (class_count, value_count)."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from sas.evaluation.estimates import Estimate

# A group's weight is proportional to 1 / (1 / size + 1 / HALF_WEIGHT_GROUP_SIZE), as in a random-effects model whose
# groups differ by 5 points: a tiny group has almost no weight, and a huge one does not dominate.
HALF_WEIGHT_GROUP_SIZE = 100
IDENTIFIABILITY_TOLERANCE = 1e-8


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Average dependent estimates. Their mean standard error bounds that of the average, whatever their correlation."""
    return Estimate(
        fmean(estimate.value for estimate in estimates),
        fmean(estimate.standard_error for estimate in estimates),
        fmean(estimate.continuity_correction for estimate in estimates),
    )


@dataclass(frozen=True)
class GroupOutcomes:
    """The number of samples and of correct predictions in each group."""

    counts: np.ndarray
    correct_counts: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return self.counts / (self.counts + HALF_WEIGHT_GROUP_SIZE)

    @property
    def accuracies(self) -> np.ndarray:
        """The accuracy of each group, or 0 for an empty group."""
        return self.correct_counts / np.maximum(self.counts, 1)

    def drop_values(self, value_indices: Sequence[int]) -> GroupOutcomes:
        """Return a copy in which the groups of `value_indices` are empty."""
        keep_mask = ~np.isin(np.arange(self.counts.shape[1]), value_indices)
        return GroupOutcomes(self.counts * keep_mask, self.correct_counts * keep_mask)

    def split_in_half(self, rng: np.random.Generator) -> tuple[GroupOutcomes, GroupOutcomes]:
        """Divide each group's samples between two disjoint halves at random."""
        counts = self.counts.astype(int)
        correct_counts = self.correct_counts.astype(int)
        half_counts = (counts + rng.integers(2, size=counts.shape)) // 2
        half_correct_counts = rng.hypergeometric(correct_counts, counts - correct_counts, half_counts)
        return (
            GroupOutcomes(half_counts, half_correct_counts),
            GroupOutcomes(counts - half_counts, correct_counts - half_correct_counts),
        )

    def estimate_alignment_effect(self, aligned_values: np.ndarray) -> Estimate | None:
        """Estimate `effect` in `accuracy = class term + value term + effect * is_aligned` by weighted least squares.

        The value terms absorb a value that is hard for every class. Returns None if the nonempty groups do not
        determine `effect`. `aligned_values` has one value index per class.
        """
        indicator = np.eye(self.counts.shape[1])[aligned_values]
        return self._estimate_coefficient(indicator, remove_main_effects(indicator, self.weights))

    def estimate_value_effect(self, value_index: int, class_mask: np.ndarray) -> Estimate | None:
        """Estimate how much more accurate the classes in `class_mask` are on one value than on their other values."""
        indicator = np.zeros(self.counts.shape)
        indicator[class_mask, value_index] = 1
        return self._estimate_coefficient(indicator, _center_rows(indicator, self.weights))

    def _estimate_coefficient(self, regressor: np.ndarray, residuals: np.ndarray) -> Estimate | None:
        """Apply the Frisch-Waugh-Lovell theorem. `residuals` is `regressor` without the other terms of the model."""
        weighted_residuals = self.weights * residuals
        information = (weighted_residuals * regressor).sum()
        if information < IDENTIFIABILITY_TOLERANCE:
            return None
        coefficients = weighted_residuals / information
        sizes = np.maximum(self.counts, 1)
        # Without smoothing, a small group that has no errors would have no variance.
        rates = (self.correct_counts + 1) / (self.counts + 2)
        return Estimate(
            float(np.clip((coefficients * self.accuracies).sum(), -1, 1)),
            float(np.sqrt((coefficients**2 * rates * (1 - rates) / sizes).sum())),
            float((np.abs(coefficients) / sizes).max() / 2),  # half the largest effect of one sample
        )


def remove_main_effects(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the residuals of the weighted least squares fit `table = class term + value term`."""
    centered = _center_rows(table, weights)
    normal_matrix = np.diag(weights.sum(0)) - weights.T @ _normalize_rows(weights)
    value_terms = np.linalg.lstsq(normal_matrix, (weights * centered).sum(0), rcond=1e-10)[0]
    return centered - _center_rows(np.broadcast_to(value_terms, table.shape), weights)


def _center_rows(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return table - (_normalize_rows(weights) * table).sum(1, keepdims=True)


def _normalize_rows(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)
