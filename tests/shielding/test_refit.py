from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from sas.shielding.refit import (
    INVARIANCE_AND_MARGIN,
    NO_SHOT,
    ModelOutputs,
    Refit,
    RefitData,
    fit_refit,
    solve_ridge_regression,
)

AXES = torch.eye(24)
FOREGROUNDS = AXES[:3]
BACKGROUNDS = AXES[3:6]
COMMON = AXES[6]


def generate_outputs(shots_per_class, seed, foreground_scale=1.0, shift=0, zero_shot=FOREGROUNDS):
    """Generate three classes, each on the background `label + shift`, which the tuned logits rely on."""
    labels = torch.arange(3).repeat_interleave(shots_per_class)
    noise = 0.12 * torch.randn(len(labels), 24, generator=torch.Generator().manual_seed(seed))
    features = normalize(
        0.6 * foreground_scale * FOREGROUNDS[labels] + BACKGROUNDS[(labels + shift) % 3] + COMMON + noise
    )
    return ModelOutputs(
        features, 20 * features @ (FOREGROUNDS + 2 * BACKGROUNDS).T, 20 * features @ zero_shot.T
    ), labels


def build_refit_data(shots_per_class, **options):
    """Build data in which every shot has the shortcut, and its swap has the next class's background."""
    indices = torch.arange(3 * shots_per_class)
    backgrounds = generate_outputs(shots_per_class, 1, foreground_scale=0, **options)[0]
    swaps = generate_outputs(shots_per_class, 0, shift=1, **options)[0]
    return RefitData(
        *generate_outputs(shots_per_class, 0, **options),
        backgrounds,
        indices,
        swaps,
        indices,
        indices.roll(-shots_per_class),
    )


def compute_accuracy(logits, labels):
    return (logits.argmax(dim=1) == labels).float().mean()


@pytest.mark.parametrize("shots", [1, 2, 4, 16])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_fit_refit_removes_shortcut_present_in_all_shots(shots, shift):
    test, labels = generate_outputs(100, 2, shift=shift)
    assert compute_accuracy(test.logits, labels) == (shift == 0)
    assert (
        compute_accuracy(fit_refit(build_refit_data(shots))(test.logits, test.features, test.zero_shot), labels) > 0.95
    )


def test_fit_refit_uses_margin_only_if_zero_shot_is_inaccurate():
    wrong_texts = FOREGROUNDS.roll(1, dims=0)
    refit = fit_refit(build_refit_data(16, zero_shot=wrong_texts))
    test, labels = generate_outputs(100, 2, shift=2, zero_shot=wrong_texts)
    assert (refit.margin, fit_refit(build_refit_data(16)).margin) == (INVARIANCE_AND_MARGIN.margin, 0)
    assert compute_accuracy(refit(test.logits, test.features, test.zero_shot), labels) > 0.9


def test_fit_refit_detects_inaccurate_zero_shot_from_one_shot():
    assert (
        fit_refit(build_refit_data(1, zero_shot=FOREGROUNDS.roll(1, dims=0))).margin,
        fit_refit(build_refit_data(1)).margin,
    ) == (4, 0)


def test_exclude_shots_removes_derived_backgrounds_and_swaps():
    original = replace(build_refit_data(2), background_shot_indices=torch.tensor([0, 1, 2, 3, 4, NO_SHOT]))
    remaining = original.exclude_shots(torch.tensor([False, False, True, False, False, False]))
    assert remaining.background_shot_indices.tolist() == [0, 1, 2, 3, NO_SHOT]
    # The first swap has its background from the held-out shot, and the third its foreground.
    assert_close(remaining.swaps.features, original.swaps.features[[1, 3, 4, 5]])
    assert_close(
        remaining.shots.features[remaining.swap_foreground_shot_indices], original.shots.features[[1, 3, 4, 5]]
    )


def test_refit_preserves_unseen_classes_and_supports_reordered_columns():
    refit = Refit.from_state(fit_refit(build_refit_data(4)).state())
    test, _ = generate_outputs(2, 2)
    original = refit(test.logits, test.features, test.zero_shot)
    assert_close(refit(test.logits, test.features, test.zero_shot, [None] * 3), test.logits)
    mixed = refit(test.logits.flip(1), test.features, test.zero_shot.flip(1), [2, None, 0])
    assert_close(mixed[:, 1], test.logits[:, 1])
    assert_close(mixed[:, 0] - mixed[:, 2], original[:, 2] - original[:, 0], atol=1e-4, rtol=0)


def test_solve_ridge_regression_ignores_class_size():
    balanced, indices = (
        build_refit_data(16),
        torch.tensor([*range(48), *list(range(16)) * 4]),
    )  # five copies of the first class
    imbalanced = replace(balanced, shots=balanced.shots[indices], labels=balanced.labels[indices])
    assert_close(
        solve_ridge_regression(imbalanced, INVARIANCE_AND_MARGIN).state(),
        solve_ridge_regression(balanced, INVARIANCE_AND_MARGIN).state(),
        atol=1e-4,
        rtol=0,
    )
