"""The neutral refit: a linear residual on frozen features, fitted by ridge regression on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot, pad

NO_SHOT = -1  # the shot index of an image that is not derived from a shot
# The margin is proportional to the shots per class between these two values.
MIN_MARGIN_SHOT_COUNT = 2
MAX_MARGIN_SHOT_COUNT = 8
FOLD_COUNT = 4
MIN_LOSS_IMPROVEMENT = 0.005  # nats
TEMPERATURES = (0.25, 0.5, 1, 2, 4, 8, 16)
BIAS_SCALE = 3.0  # the constant feature; a large one leaves the bias almost unpenalized


def center_logits(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


@dataclass(frozen=True)
class ModelOutputs:
    """The frozen features, tuned logits and zero-shot logits of a set of images."""

    features: Tensor  # (images, dimension)
    logits: Tensor  # (images, classes)
    zero_shot: Tensor | None = None  # (images, classes)

    def __getitem__(self, indices: Tensor | slice) -> ModelOutputs:
        return ModelOutputs(
            self.features[indices], self.logits[indices], None if self.zero_shot is None else self.zero_shot[indices]
        )

    @property
    def normalized_features(self) -> Tensor:
        return normalize(self.features.double())

    def blend_logits(self, blend: float) -> Tensor:
        """Return centered base logits: `blend` times the method's plus `1 - blend` times zero-shot's."""
        return center_logits(
            (self.logits if self.zero_shot is None else self.zero_shot.lerp(self.logits, blend)).double()
        )


@dataclass(frozen=True)
class RefitData:
    """The training data of a refit."""

    shots: ModelOutputs
    labels: Tensor  # (shots,), with every class present
    backgrounds: ModelOutputs  # the pseudo images
    background_shot_indices: Tensor  # (backgrounds,): the shot that each was extracted from, or NO_SHOT
    swaps: ModelOutputs  # foregrounds on backgrounds of other classes
    swap_foreground_shot_indices: Tensor  # (swaps,): the source of each foreground
    swap_background_shot_indices: Tensor  # (swaps,): the source of each background, or NO_SHOT

    def exclude_shots(self, holdout_mask: Tensor) -> RefitData:
        """Return the data without the shots in `holdout_mask` and without the images derived from them."""
        keep_mask = pad(~holdout_mask, (0, 1), value=True)  # the last entry is NO_SHOT's
        new_indices = pad((~holdout_mask).cumsum(dim=0) - 1, (0, 1), value=NO_SHOT)
        background_mask = keep_mask[self.background_shot_indices]
        swap_mask = keep_mask[self.swap_foreground_shot_indices] & keep_mask[self.swap_background_shot_indices]
        return RefitData(
            self.shots[~holdout_mask],
            self.labels[~holdout_mask],
            self.backgrounds[background_mask],
            new_indices[self.background_shot_indices[background_mask]],
            self.swaps[swap_mask],
            new_indices[self.swap_foreground_shot_indices[swap_mask]],
            new_indices[self.swap_background_shot_indices[swap_mask]],
        )


def to_index_tensor(indices: list[int]) -> Tensor:
    return torch.tensor(indices, dtype=torch.long)


@dataclass(frozen=True)
class Refit:
    """Corrects the logits of a method by a linear function of the normalized frozen features."""

    weights: Tensor  # (dimension, trained classes)
    bias: Tensor  # (trained classes,)
    blend: float  # the method's weight in the base logits; zero-shot has `1 - blend`
    margin: float  # of the selected `RefitHyperparameters`

    def __call__(
        self,
        logits: Tensor,
        features: Tensor,
        zero_shot: Tensor | None = None,
        trained_indices: Sequence[int | None] | None = None,
    ) -> Tensor:
        """Return refitted logits (images, classes).

        Args:
            logits: The method's logits (images, classes).
            features: Frozen features (images, dimension).
            zero_shot: Zero-shot logits (images, classes), or None to use `logits` alone.
            trained_indices: Each column's index among the trained classes. A column with None is unchanged.
        """
        indices = range(logits.shape[1]) if trained_indices is None else trained_indices
        trained_index_by_column = {column: index for column, index in enumerate(indices) if index is not None}
        if not trained_index_by_column:
            return logits
        columns = list(trained_index_by_column)
        logits = logits.float()
        base_logits = logits if zero_shot is None else zero_shot.lerp(logits, self.blend)
        residual = normalize(features.float()) @ self.weights.to(logits) + self.bias.to(logits)
        refitted = base_logits[:, columns] + residual[:, list(trained_index_by_column.values())]
        # The trained classes keep their mean, so that they neither gain nor lose against unseen ones.
        refitted = refitted + (logits[:, columns] - refitted).mean(dim=1, keepdim=True)
        return logits.index_copy(1, torch.tensor(columns, device=logits.device), refitted)

    def state(self) -> dict[str, Tensor]:
        scalars = {"blend": torch.tensor(self.blend), "margin": torch.tensor(self.margin)}
        return {"weights": self.weights, "bias": self.bias, **scalars}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Refit:
        return cls(state["weights"], state["bias"], state["blend"].item(), state["margin"].item())


@dataclass(frozen=True, kw_only=True)
class RefitHyperparameters:
    blend: float  # the method's weight in the base logits; low, because tuning adds most of a shortcut
    margin: float  # in logits, the target lead of the true class
    ridge: float  # divided by the number of classes, since each class's fraction of the shots is too
    # The weights of four mean squared errors.
    invariance_weight: float = 4.0
    shot_weight: float = 0.0
    swap_weight: float = 0.0
    background_weight: float = 0.0


# If the base logits already separate the classes, a margin fitted on few images only adds noise.
INVARIANCE_ONLY = RefitHyperparameters(blend=0.2, margin=0.0, ridge=0.04)
INVARIANCE_AND_MARGIN = RefitHyperparameters(
    blend=0.3, margin=16.0, ridge=0.12, shot_weight=1.0, swap_weight=3.0, background_weight=4.0
)


def fit_refit(data: RefitData) -> Refit:
    """Fit a refit, selecting `INVARIANCE_ONLY` or `INVARIANCE_AND_MARGIN` by cross-validation."""
    shots_per_class = len(data.labels) / len(data.labels.unique())
    with_margin = replace(
        INVARIANCE_AND_MARGIN,
        margin=INVARIANCE_AND_MARGIN.margin
        * min(1.0, max(shots_per_class, MIN_MARGIN_SHOT_COUNT) / MAX_MARGIN_SHOT_COUNT),
    )
    if data.shots.zero_shot is None:  # blending and cross-validation both need zero-shot logits
        return solve_ridge_regression(data, replace(with_margin, blend=1.0))
    if shots_per_class == 1:  # nothing can be held out, but zero-shot has seen none of the shots
        uses_margin = bool((data.shots.zero_shot.argmax(dim=1) != data.labels).any())
    else:
        uses_margin = _has_lower_validation_loss(data, with_margin, INVARIANCE_ONLY)
    return solve_ridge_regression(data, with_margin if uses_margin else INVARIANCE_ONLY)


def solve_ridge_regression(data: RefitData, hyperparameters: RefitHyperparameters) -> Refit:
    """Fit the residual to four kinds of target for the centered logits.

    A swap targets the logits of its shot. Shots and swaps each target their class's mean logits, with that class
    raised to lead by at least the margin. A background targets zero.
    """
    labels = data.labels
    swap_labels = data.labels[data.swap_foreground_shot_indices]
    (shots, shot_logits), (swaps, swap_logits), (backgrounds, background_logits) = (
        (outputs.normalized_features, outputs.blend_logits(hyperparameters.blend))
        for outputs in (data.shots, data.swaps, data.backgrounds)
    )
    class_count = shot_logits.shape[1]
    one_hot_labels = one_hot(labels, class_count).double()
    means = one_hot_labels.T @ shot_logits / one_hot_labels.sum(dim=0)[:, None]
    leads = means.diag() - means.clone().fill_diagonal_(-torch.inf).amax(dim=1)
    targets = center_logits(means + torch.diag((hyperparameters.margin - leads).clamp(min=0)))
    feature_mean = _compute_balanced_weights(labels) @ shots

    def build_design_matrix(features: Tensor) -> Tensor:
        return pad(features - feature_mean, (0, 1), value=BIAS_SCALE)

    original_indices = data.swap_foreground_shot_indices
    terms = [
        (
            hyperparameters.invariance_weight,
            build_design_matrix(swaps) - build_design_matrix(shots[original_indices]),
            shot_logits[original_indices] - swap_logits,
            swap_labels,
        ),
        (hyperparameters.shot_weight, build_design_matrix(shots), targets[labels] - shot_logits, labels),
        (hyperparameters.swap_weight, build_design_matrix(swaps), targets[swap_labels] - swap_logits, swap_labels),
        (
            hyperparameters.background_weight,
            build_design_matrix(backgrounds),
            -background_logits,
            labels.new_zeros(len(backgrounds)),
        ),
    ]
    gram = hyperparameters.ridge / class_count * torch.eye(len(feature_mean) + 1, dtype=torch.float64)
    moments = torch.zeros(len(feature_mean) + 1, class_count, dtype=torch.float64)
    for weight, design_matrix, errors, classes in terms:
        if weight:
            weighted = weight * _compute_balanced_weights(classes) * design_matrix.T
            gram += weighted @ design_matrix
            moments += weighted @ errors
    solution = torch.linalg.solve(gram, moments)
    bias = BIAS_SCALE * solution[-1] - feature_mean @ solution[:-1]
    return Refit(solution[:-1].float(), bias.float(), hyperparameters.blend, hyperparameters.margin)


def _has_lower_validation_loss(
    data: RefitData, candidate: RefitHyperparameters, reference: RefitHyperparameters
) -> bool:
    """Return whether the validation loss of `candidate` is more than one standard error below `reference`'s.

    Swaps are evaluated too, so the shortcut cannot win even when every shot carries it.
    """
    labels = data.labels
    rank = (one_hot(labels).cumsum(dim=0) - 1).gather(1, labels[:, None])[:, 0]
    folds = torch.where(labels.bincount()[labels] > 1, rank % FOLD_COUNT, -1)  # a class's only shot is never held out
    candidate_losses, holdout_labels = _compute_holdout_losses(data, candidate, folds)
    reference_losses, _ = _compute_holdout_losses(data, reference, folds)
    gains = reference_losses - candidate_losses
    weights = _compute_balanced_weights(holdout_labels)
    mean = weights @ gains
    return bool(mean > max(float((weights * (gains - mean)).norm()), MIN_LOSS_IMPROVEMENT))


def _compute_holdout_losses(
    data: RefitData, hyperparameters: RefitHyperparameters, folds: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy at the best temperature, and the label, of each held-out shot and swap."""
    logits = []
    labels = []
    for fold in folds[folds >= 0].unique().tolist():
        holdout_mask = folds == fold
        # The method has memorized the shots, so the folds start from zero-shot alone.
        refit = solve_ridge_regression(data.exclude_shots(holdout_mask), replace(hyperparameters, blend=0.0))
        for outputs, shot_indices in (
            (data.shots, torch.arange(len(holdout_mask))),
            (data.swaps, data.swap_foreground_shot_indices),
        ):
            holdout_outputs = outputs[holdout_mask[shot_indices]]
            logits.append(
                holdout_outputs.blend_logits(0.0)
                + holdout_outputs.normalized_features @ refit.weights.double()
                + refit.bias
            )
            labels.append(data.labels[shot_indices][holdout_mask[shot_indices]])
    holdout_logits = torch.cat(logits)
    holdout_labels = torch.cat(labels)
    candidates = [
        cross_entropy(holdout_logits / temperature, holdout_labels, reduction="none") for temperature in TEMPERATURES
    ]
    return min(candidates, key=lambda losses: float(_compute_balanced_weights(holdout_labels) @ losses)), holdout_labels


def _compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return sample weights that sum to 1, with the same total for each class, so that class size has no effect."""
    return 1 / (labels.bincount()[labels].double() * len(labels.unique()))
