import pytest
import torch

from sas.shielding.head_refit import HeadRefitData, refit_linear_head

LABELS = torch.arange(3).repeat(16)
# Coordinates 0-2 encode the class and coordinates 3-5 the background. The head relies mostly on the background.
WEIGHT = torch.cat([torch.eye(3), 3 * torch.eye(3)], dim=1)


def generate_features(background_labels, seed):
    noise = torch.randn(len(LABELS), 6, generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.eye(3)[LABELS], torch.eye(3)[background_labels]], dim=1) + 0.1 * noise


def compute_accuracy(weight, bias, features):
    return ((features @ weight.T + bias).argmax(1) == LABELS).float().mean()


@pytest.mark.parametrize("feature_scale", [0.01, 1, 100])
def test_refit_removes_background_reliance_at_any_feature_scale(feature_scale):
    data = HeadRefitData(
        shot_features=feature_scale * generate_features(LABELS, 0),
        labels=LABELS,
        swap_features=feature_scale * generate_features((LABELS + 1 + torch.arange(48) % 2) % 3, 1),
        swap_shot_indices=torch.arange(len(LABELS)),
    )
    head = WEIGHT / feature_scale, torch.zeros(3)
    refitted_head = refit_linear_head(*head, data)
    conflicting_features = feature_scale * generate_features((LABELS + 1) % 3, 2)
    assert compute_accuracy(*head, conflicting_features) == 0
    assert compute_accuracy(*refitted_head, conflicting_features) == 1
    assert compute_accuracy(*refitted_head, feature_scale * generate_features(LABELS, 3)) == 1
