from pathlib import Path

import numpy as np
import pytest

from sas.data.dataset import Sample
from sas.evaluation.estimates import compute_worst_group_gain_interval, estimate_paired_gain
from sas.evaluation.metrics import compute_gains


def test_paired_interval_depends_on_discordant_samples_only():
    baseline_correct = np.arange(200) < 100
    only_corrections = estimate_paired_gain(baseline_correct, np.arange(200) < 112)
    many_disagreements = estimate_paired_gain(baseline_correct, np.arange(200) >= 88)
    assert only_corrections.value == pytest.approx(0.06) == many_disagreements.value
    assert many_disagreements.get_interval()[0] < 0 < only_corrections.get_interval()[0]


def test_three_corrected_samples_are_no_evidence_of_gain():
    assert estimate_paired_gain(np.zeros(3, dtype=bool), np.ones(3, dtype=bool)).get_interval()[0] < 0


@pytest.mark.parametrize(
    ("baseline_rates", "shielded_rates"),
    [([0.7] * 4, [0.7] * 4), ([0.4, 0.9, 0.9, 0.95], [0.8, 0.75, 0.8, 0.9]), ([0.5, 0.9], [0.6, 0.9])],
)
def test_worst_group_interval_covers_true_gain(baseline_rates, shielded_rates):
    rng = np.random.default_rng(0)
    true_gain = min(shielded_rates) - min(baseline_rates)
    covered_count = 0
    for _ in range(200):
        masks = [[rng.random(50) < rate for rate in rates] for rates in (baseline_rates, shielded_rates)]
        low, high = compute_worst_group_gain_interval(*masks)
        covered_count += low <= true_gain <= high
        assert high - low < 0.75
    assert covered_count >= 186


def test_worst_group_gain_is_zero_if_errors_move_to_another_group():
    samples = [Sample(Path(), 0, group) for group in ("grass", "sand") for _ in range(50)]
    predictions = (np.arange(100) < 30).astype(int)
    gains = compute_gains(predictions, predictions[::-1], samples, np.arange(100) < 50)
    assert (gains["worst_group"]["value"], gains["worst_group"]["count"]) == (0, 50)
    assert gains["worst_group"]["interval"][0] < 0 < gains["worst_group"]["interval"][1]
    assert gains["counter_accuracy"]["value"] == pytest.approx(60)
