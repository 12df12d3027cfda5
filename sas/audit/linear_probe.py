"""The training loop for heads on frozen embeddings, and Group DRO."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sas.audit.dataset import EmbeddingDataset, Predictor, compute_group_means
from sas.errors import SasError
from sas.evaluation.estimates import compute_balancing_weights

GCE_EXPONENT = 0.7
MIN_DEFAULT_STEP_COUNT = 500
DEFAULT_STEPS_PER_CLASS = 5

# Takes the model and a batch's features, labels and sample indices.
LossFunction = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]
# Rates a predictor on validation data. Higher is better.
Scorer = Callable[[Predictor], float]


@dataclass(frozen=True, kw_only=True)
class HeadTrainConfig:
    """Minibatch training with replacement, whose cost does not depend on the number of samples."""

    class_count: int
    steps: int = MIN_DEFAULT_STEP_COUNT
    batch_size: int = 128
    # None: linear decay from 0.3 / sqrt(dimension), which changes the logits at the same rate for every dimension.
    learning_rate: float | None = None
    momentum: float = 0.9
    weight_decay: float = 1e-3
    use_adam: bool = False
    max_grad_norm: float | None = None
    validation_interval: int = 50  # in steps
    seed: int = 0

    def with_epochs(self, epoch_count: float, sample_count: int) -> HeadTrainConfig:
        return replace(self, steps=max(1, round(epoch_count * sample_count / self.batch_size)))

    def with_adam(self) -> HeadTrainConfig:
        return replace(self, use_adam=True, learning_rate=1e-3)


@dataclass(frozen=True)
class Head:
    """A trained module, callable as a `Predictor`."""

    model: nn.Module

    def __call__(self, features: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self.model.eval()(torch.from_numpy(features)).numpy()


def get_default_steps(class_count: int) -> int:
    """Scale the step count with `class_count`, because a batch holds few samples per class when there are many."""
    return max(MIN_DEFAULT_STEP_COUNT, DEFAULT_STEPS_PER_CLASS * class_count)


def apply_scaler(scaler: StandardScaler, dataset: EmbeddingDataset) -> EmbeddingDataset:
    return replace(dataset, features=scaler.transform(dataset.features)) if dataset else dataset


def standardize_features(
    train: EmbeddingDataset, *held_out: EmbeddingDataset
) -> tuple[StandardScaler, list[EmbeddingDataset]]:
    """Standardize all datasets with the statistics of `train`.

    Unit-length embeddings have a small variance and a large common offset, on which usual learning rates underfit.
    """
    scaler = StandardScaler().fit(train.features)
    return scaler, [apply_scaler(scaler, dataset) for dataset in (train, *held_out)]


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and restore the caller's state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_linear_head(input_dimension: int, output_dimension: int) -> nn.Module:
    """Build a zero-initialized linear layer without consuming random numbers."""
    head = nn.utils.skip_init(nn.Linear, input_dimension, output_dimension)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def build_mlp(
    input_dimension: int, hidden_dimension: int, output_dimension: int, seed: int, dropout: float = 0.0
) -> nn.Module:
    with use_seed(seed):
        return nn.Sequential(
            nn.Linear(input_dimension, hidden_dimension),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden_dimension, output_dimension),
        )


def compute_cross_entropy(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
    return cross_entropy(model(features), labels)


def compute_gce_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
    """Compute the generalized cross-entropy `(1 - p^q) / q`, which biases a head toward the easiest feature."""
    losses = cross_entropy(model(features), labels, reduction="none")
    return ((1 - torch.exp(-GCE_EXPONENT * losses)) / GCE_EXPONENT).mean()


def make_worst_group_scorer(dataset: EmbeddingDataset, group_ids: np.ndarray) -> Scorer:
    return lambda predict: float(compute_group_means(group_ids, dataset.get_correct_mask(predict)).min())


@torch.enable_grad()
def fit_head(
    dataset: EmbeddingDataset,
    config: HeadTrainConfig,
    sample_weights: np.ndarray | None = None,
    compute_loss: LossFunction = compute_cross_entropy,
    scorer: Scorer | None = None,
    model: nn.Module | None = None,
) -> Head:
    """Train a head on `dataset`.

    Args:
        dataset: Standardized training samples.
        config: The optimizer and schedule.
        sample_weights: Unnormalized sampling probabilities, shape (sample_count,). Default: uniform.
        compute_loss: The loss of one batch.
        scorer: If given, the result has the parameters of the earliest validated step with the best score.
        model: The module to train in place. Default: a new linear layer.
    """
    dimension = dataset.features.shape[1]
    model = model or build_linear_head(dimension, config.class_count)
    features = torch.from_numpy(dataset.features)
    labels = torch.from_numpy(dataset.labels)
    parameters = list(model.parameters())
    learning_rate = config.learning_rate or 0.3 / dimension**0.5
    optimizer = (
        torch.optim.Adam(parameters, learning_rate, weight_decay=config.weight_decay, fused=True)
        if config.use_adam
        else torch.optim.SGD(parameters, learning_rate, config.momentum, weight_decay=config.weight_decay, fused=True)
    )
    probabilities = None if sample_weights is None else sample_weights / sample_weights.sum(dtype=float)
    rng = np.random.default_rng(config.seed)
    batches = rng.choice(len(dataset), (config.steps, config.batch_size), p=probabilities)
    best_score = -np.inf
    best_state = None
    model.train()
    with use_seed(config.seed):
        for step, indices in enumerate(torch.from_numpy(batches), start=1):
            compute_loss(model, features.index_select(0, indices), labels[indices], indices).backward()
            if config.max_grad_norm:
                nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if config.learning_rate is None:
                optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / config.steps)
            if scorer and (step % config.validation_interval == 0 or step == config.steps):
                score = scorer(Head(model))
                if score > best_score:
                    best_score = score
                    best_state = deepcopy(model.state_dict())
                model.train()
    if best_state:
        model.load_state_dict(best_state)
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise SasError(
            f"Head training diverged: parameters are not finite after {config.steps} steps with "
            f"learning_rate={learning_rate:g} and weight_decay={config.weight_decay:g}. Reduce either value."
        )
    return Head(model)


def fit_group_dro_head(
    dataset: EmbeddingDataset, config: HeadTrainConfig, scorer: Scorer, step_size: float = 0.01, adjustment: float = 0.0
) -> tuple[Head, np.ndarray]:
    """Train a linear head with Group DRO (Sagawa et al., 2020), sampling groups with equal probability.

    Args:
        dataset: Standardized training samples, all with an attribute.
        config: The optimizer and schedule.
        scorer: Selects the stopping step.
        step_size: The step size of the exponentiated gradient update of the group weights.
        adjustment: `adjustment / sqrt(group size)` is added to each group's loss in that update.

    Returns:
        The head, and the final group weights, shape (group_count,).
    """
    group_ids = torch.from_numpy(dataset.group_ids)
    group_sizes = group_ids.bincount()
    group_count = len(group_sizes)
    adjustments = adjustment / group_sizes.sqrt()
    log_weights = torch.zeros(group_count)

    def compute_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        losses = cross_entropy(model(features), labels, reduction="none")
        batch_group_ids = group_ids[indices]
        counts = batch_group_ids.bincount(minlength=group_count).clamp(min=1)
        group_losses = torch.zeros(group_count).index_add(0, batch_group_ids, losses) / counts
        log_weights.add_(step_size * (group_losses.detach() + adjustments))
        return log_weights.softmax(0) @ group_losses

    head = fit_head(dataset, config, compute_balancing_weights(dataset.group_ids), compute_loss, scorer)
    return head, log_weights.softmax(0).numpy()
