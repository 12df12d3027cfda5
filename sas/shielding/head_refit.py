"""The refit of a trained classifier's linear head. The result is again a linear head on the same features."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad

# The weights of three mean squared errors and of the L2 penalty on the change, selected on validation images.
INVARIANCE_WEIGHT = 4.0
SHOT_WEIGHT = 1.0
SWAP_WEIGHT = 3.0
RIDGE_PENALTY = 0.2  # divided by the number of classes, since each class's fraction of the shots is too
BIAS_SCALE = 3.0  # the constant feature; a large one leaves the bias almost unpenalized


@dataclass(frozen=True, kw_only=True)
class HeadRefitData:
    """The classifier's features of the shots, and of the shots' foregrounds on backgrounds of other classes."""

    shot_features: Tensor  # (shot_count, dimension)
    labels: Tensor  # (shot_count,), with every class present
    swap_features: Tensor  # (swap_count, dimension)
    swap_shot_indices: Tensor  # (swap_count,): the source of each foreground


def refit_linear_head(weight: Tensor, bias: Tensor, data: HeadRefitData) -> tuple[Tensor, Tensor]:
    """Fit a change of the head by ridge regression, so that a swap gets the logits of its foreground's class.

    A swap targets the logits of its shot. Shots and swaps each target the mean logits of their class's shots.

    Args:
        weight: Shape (class_count, dimension).
        bias: Shape (class_count,).
        data: The training data.

    Returns:
        The new weight and bias.
    """
    class_count, dimension = weight.shape
    shot_features = data.shot_features.double()
    swap_features = data.swap_features.double()
    swap_labels = data.labels[data.swap_shot_indices]
    one_hot_labels = one_hot(data.labels, class_count).double()
    class_means = one_hot_labels.T @ shot_features / one_hot_labels.sum(dim=0)[:, None]
    # Standardizing by one scalar makes the penalty independent of the feature scale, and keeps the result linear.
    center = class_means.mean(dim=0)
    scale = (shot_features - center).square().sum(dim=1).mean().sqrt().clamp(min=torch.finfo(torch.float32).eps)

    def build_inputs(features: Tensor) -> Tensor:
        return pad((features - center) / scale, (0, 1), value=BIAS_SCALE)

    def compute_logits(features: Tensor) -> Tensor:
        return linear(features, weight.double(), bias.double())

    targets = compute_logits(class_means) - compute_logits(center)
    original_features = shot_features[data.swap_shot_indices]
    terms = [
        (
            INVARIANCE_WEIGHT,
            build_inputs(swap_features) - build_inputs(original_features),
            compute_logits(original_features) - compute_logits(swap_features),
            swap_labels,
        ),
        (SHOT_WEIGHT, build_inputs(shot_features), targets[data.labels] - compute_logits(shot_features), data.labels),
        (SWAP_WEIGHT, build_inputs(swap_features), targets[swap_labels] - compute_logits(swap_features), swap_labels),
    ]
    gram = RIDGE_PENALTY / class_count * torch.eye(dimension + 1, dtype=torch.float64)
    moments = torch.zeros(dimension + 1, class_count, dtype=torch.float64)
    for term_weight, inputs, errors, labels in terms:
        weighted_inputs = term_weight / (class_count * labels.bincount()[labels]) * inputs.T  # classes count equally
        gram += weighted_inputs @ inputs
        moments += weighted_inputs @ errors
    solution = torch.linalg.solve(gram, moments)
    weight_change = solution[:-1].T / scale
    return (weight + weight_change).float(), (bias + BIAS_SCALE * solution[-1] - weight_change @ center).float()
