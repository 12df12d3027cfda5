import numpy as np
import pytest

from sas.audit.contrasts import GroupOutcomes
from sas.audit.reliance import estimate_reliance

ASSOCIATED_COUNTS = [[95, 5], [5, 95]]
INDEPENDENT_COUNTS = [[50, 50], [50, 50]]


def estimate_from_tables(train_counts, accuracies, group_sizes=400):
    counts = np.broadcast_to(group_sizes, np.shape(accuracies))
    outcomes = GroupOutcomes(counts, np.round(counts * np.array(accuracies)))
    class_names = [f"c{index}" for index in range(counts.shape[0])]
    value_names = [f"v{index}" for index in range(counts.shape[1])]
    return estimate_reliance(np.array(train_counts), outcomes, class_names, value_names)


def test_reliance_equals_aligned_minus_conflicting_accuracy():
    result = estimate_from_tables(ASSOCIATED_COUNTS, [[0.9, 0.6], [0.7, 0.8]])
    assert (result.verdict, result.aligned) == ("detected", {"c0": "v0", "c1": "v1"})
    assert result.reliance == pytest.approx(0.2)
    assert result.cramers_v == pytest.approx(0.9)
    assert result.interval == pytest.approx((0.158, 0.242), abs=0.002)
    assert "'c0' with 'v0'" in result.reason


@pytest.mark.parametrize("accuracies", [[[0.95, 0.6], [0.5, 0.9]], [[0.6, 0.95], [0.9, 0.5]]])
def test_reliance_detects_bias_without_training_association(accuracies):
    result = estimate_from_tables(INDEPENDENT_COUNTS, accuracies)
    assert result.verdict == "detected"
    assert "pretrained" in result.reason


@pytest.mark.parametrize(
    ("train_counts", "accuracies"),
    [
        (INDEPENDENT_COUNTS, [[0.98, 0.85], [0.9, 0.3]]),  # one class loses more accuracy
        ([[95, 5], [95, 5], [5, 95]], [[0.95, 0.5]] * 3),  # two classes have the same aligned value
        ([[90, 5, 5], [5, 90, 5]], [[0.95, 0.95, 0.5]] * 2),  # no class is aligned with the hard value
    ],
)
def test_reliance_ignores_hard_value(train_counts, accuracies):
    result = estimate_from_tables(train_counts, accuracies)
    assert result.verdict == "not_detected"
    assert "hard subgroup" in result.reason


def test_reliance_is_not_diluted_by_many_classes():
    result = estimate_from_tables([[2, 98]] + [[98, 2]] * 9, [[0.65, 0.95]] + [[0.95, 0.65]] * 9)
    assert result.reliance == pytest.approx(0.3)


@pytest.mark.parametrize("group_size", [4, 5, 10])
def test_reliance_is_unknown_for_few_correct_samples(group_size):
    assert estimate_from_tables(ASSOCIATED_COUNTS, np.ones((2, 2)), group_size).verdict == "unknown"


def test_reliance_detects_pretrained_bias_beside_hard_value():
    result = estimate_from_tables(np.full((2, 3), 50), [[0.95, 0.6, 0.3], [0.6, 0.95, 0.3]])
    assert (result.verdict, result.hard_values) == ("detected", ("v2",))
    assert result.reliance == pytest.approx(0.35)


@pytest.mark.parametrize("smallest_size", [0, 1, 4])
def test_tiny_group_does_not_veto_verdict(smallest_size):
    sizes = np.where(np.eye(3), 400, 30)
    sizes[2, 0] = smallest_size
    result = estimate_from_tables(np.where(np.eye(3), 400, 30), np.where(np.eye(3), 0.95, 0.45), sizes)
    assert result.verdict == "detected"
    assert result.reliance == pytest.approx(0.5, abs=0.03)


def test_reliance_names_group_without_which_effect_is_unidentifiable():
    result = estimate_from_tables(ASSOCIATED_COUNTS, [[0.95, 0.4], [0, 0.95]], [[200, 200], [0, 200]])
    assert (result.verdict, result.reliance) == ("unknown", None)
    assert "(c1, v0)" in result.reason


@pytest.mark.parametrize("accuracies", [[[1, 0.1], [0.1, 1]], [[0, 1], [1, 0]]])
def test_reliance_interval_stays_in_range(accuracies):
    result = estimate_from_tables(ASSOCIATED_COUNTS, accuracies, 10)
    assert -1 <= result.interval[0] <= result.reliance <= result.interval[1] <= 1


@pytest.mark.parametrize(
    "sizes", [[[200, 2], [200, 200]], [[10, 10], [10, 10]], np.eye(4, dtype=int)[np.arange(20) % 4] * 50 + 1]
)
def test_alignment_interval_covers_true_effect(sizes):
    rng = np.random.default_rng(0)
    counts = np.array(sizes)
    aligned_values = np.arange(len(counts)) % counts.shape[1]
    accuracies = 0.6 + 0.2 * np.eye(counts.shape[1])[aligned_values] + np.linspace(0, 0.15, counts.shape[1])
    intervals = [
        GroupOutcomes(counts, rng.binomial(counts, accuracies)).estimate_alignment_effect(aligned_values).get_interval()
        for _ in range(400)
    ]
    assert np.mean([low <= 0.2 <= high for low, high in intervals]) >= 0.93


def test_cross_fitting_removes_selection_bias():
    rng = np.random.default_rng(0)
    result = estimate_from_tables(np.full((60, 4), 50), rng.binomial(6, 0.6, (60, 4)) / 6, 6)
    assert abs(result.reliance) < 0.08  # selecting and measuring on the same samples gives about 0.27
