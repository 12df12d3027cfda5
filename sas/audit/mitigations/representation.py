"""Mitigations that remove the attribute from the features, or prevent the head from using it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf_shrinkage, shrunk_covariance
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot, softplus

from sas.audit.dataset import EmbeddingDataset, Predictor, compute_group_means, encode_pairs
from sas.audit.linear_probe import Head, build_linear_head, build_mlp, fit_head
from sas.audit.mitigations.base import (
    Candidate,
    Candidates,
    MitigationContext,
    compute_attribute_directions,
    iterate_weight_decays,
)
from sas.audit.mitigations.text_guided import fit_zero_shot, require_prompts
from sas.evaluation.estimates import compute_balancing_weights

ADAPTER_WIDTH = 128
ADVERSARY_WIDTH = 256
ADAPTER_LOGIT_SCALE = 100
CONTRASTIVE_TEMPERATURE = 0.1
POSITIVES_PER_ANCHOR = 64  # also the number of negatives
NEGATIVE_NEIGHBOR_COUNT = 1024
MAX_CONTRASTIVE_SAMPLE_COUNT = 10_000
GRADIENT_PENALTIES = (1000, 100, 10, 1)
SHRINKAGE_SAMPLE_COUNT = 5000
MIN_SHRINKAGE = 1e-4

FeatureTransform = Callable[[np.ndarray], np.ndarray]


class _AdversarialModel(nn.Module):
    def __init__(self, dimension: int, class_count: int, value_count: int, seed: int) -> None:
        super().__init__()
        self.adapter = build_mlp(dimension, ADAPTER_WIDTH, ADAPTER_WIDTH, seed)
        self.head = build_linear_head(ADAPTER_WIDTH, class_count)
        self.adversary = build_mlp(ADAPTER_WIDTH + class_count, ADVERSARY_WIDTH, value_count, seed + 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.adapter(features))


def fit_adversarial(context: MitigationContext) -> Candidates:
    """Train an adapter from whose output an adversary cannot predict the attribute.

    The adversary is conditioned on the class. Otherwise, removing the attribute would remove the correlated class too.
    """
    train = context.grouped_train
    config = context.train_config
    attributes = torch.from_numpy(train.attributes)
    class_weights = compute_balancing_weights(train.labels)
    adversary_weights = torch.from_numpy(compute_balancing_weights(train.group_ids) / class_weights).float()
    network = _AdversarialModel(train.features.shape[1], config.class_count, int(attributes.max()) + 1, config.seed)

    def compute_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        adapted = network.adapter(features)
        gradient_reversed = 2 * adapted.detach() - adapted
        attribute_logits = network.adversary(torch.cat([gradient_reversed, one_hot(labels, config.class_count)], dim=1))
        adversary_losses = cross_entropy(attribute_logits, attributes[indices], reduction="none")
        adversary_loss = (adversary_weights[indices] * adversary_losses).mean()
        return cross_entropy(network.head(adapted), labels) + adversary_loss

    head = fit_head(train, config.with_adam(), class_weights, compute_loss, context.scorer, network)
    yield Candidate(head, note=_describe_attribute_leakage(context, Head(network.adapter)))


def _describe_attribute_leakage(context: MitigationContext, adapt: FeatureTransform) -> str:
    """Measure the attribute with a new probe, since fooling one adversary does not prove its removal.

    The probe's training groups are balanced, so it gains nothing from the class.
    """
    train = context.grouped_train
    validation = context.labeled_validation
    if not validation:
        return ""
    probe = fit_head(
        EmbeddingDataset(adapt(train.features), train.attributes, train.labels),
        replace(context.train_config, class_count=int(train.attributes.max()) + 1),
        compute_balancing_weights(train.group_ids),
    )
    correct_mask = probe(adapt(validation.features)).argmax(1) == validation.attributes
    accuracy = compute_group_means(validation.group_ids, correct_mask).mean()
    return f"A new probe predicts the attribute from the adapter's output with a group-mean accuracy of {accuracy:.0%}."


class _CosineAdapter(nn.Module):
    def __init__(self, class_embeddings: np.ndarray, seed: int) -> None:
        super().__init__()
        dimension = class_embeddings.shape[1]
        self.class_embeddings = torch.from_numpy(class_embeddings)
        self.adapter = build_mlp(dimension, ADAPTER_WIDTH, dimension, seed)

    def forward(self, features: Tensor) -> Tensor:
        return ADAPTER_LOGIT_SCALE * normalize(self.adapter(features)) @ self.class_embeddings.T


def fit_contrastive_adapter(context: MitigationContext) -> Candidates:
    """Train a contrastive adapter (Zhang and Ré, 2022).

    Anchors are zero-shot errors, positives are correct samples of the anchor's class, and negatives are its nearest
    neighbors in other classes. Contrastive steps alternate with cross-entropy steps.
    """
    rng = context.create_rng()
    network = _CosineAdapter(require_prompts(context).classes, context.train_config.seed)
    train = context.train[rng.permutation(len(context.train))[:MAX_CONTRASTIVE_SAMPLE_COUNT]]
    embeddings = context.get_normalized_embeddings(train.features)
    correct_mask = train.get_correct_mask(next(fit_zero_shot(context)).predict)
    anchor_indices = np.flatnonzero(~correct_mask & np.isin(train.labels, train.labels[correct_mask]))
    step_counter = count()

    def compute_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        if next(step_counter) % 2 or not len(anchor_indices):
            return cross_entropy(model(features), labels)
        anchor_index = rng.choice(anchor_indices)
        class_mask = train.labels == train.labels[anchor_index]
        distances = np.where(class_mask, np.inf, -embeddings @ embeddings[anchor_index])
        neighbor_indices = np.argsort(distances)[: min(NEGATIVE_NEIGHBOR_COUNT, (~class_mask).sum())]
        positives = rng.permutation(np.flatnonzero(class_mask & correct_mask))[:POSITIVES_PER_ANCHOR]
        negatives = rng.permutation(neighbor_indices)[:POSITIVES_PER_ANCHOR]
        batch_features = torch.from_numpy(train.features[np.r_[anchor_index, positives, negatives]])
        adapted = normalize(network.adapter(batch_features))
        logits = adapted[1:] @ adapted[0] / CONTRASTIVE_TEMPERATURE
        positive_logits, negative_logits = logits.split([len(positives), len(negatives)])
        return softplus(negative_logits.logsumexp(0) - positive_logits).mean()

    sample_weights = compute_balancing_weights(encode_pairs(train.labels, correct_mask.astype(int)))
    head = fit_head(train, context.train_config.with_adam(), sample_weights, compute_loss, context.scorer, network)
    yield Candidate(head, note="" if len(anchor_indices) else "There are no anchors, so only cross-entropy was used.")


def fit_explanation_penalty(context: MitigationContext) -> Candidates:
    """Penalize the input gradient along the attribute directions (Right for the Right Reasons; Ross et al., 2017)."""
    train = context.grouped_train
    config = replace(context.train_config, max_grad_norm=1.0)  # SGD diverges on the larger penalties without clipping
    directions = torch.from_numpy(compute_attribute_directions(train))
    class_weights = compute_balancing_weights(train.labels)

    def compute_loss(penalty: float, model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        logits = model(features)
        gradients = (1 - config.class_count * logits.softmax(1)) @ (model.get_parameter("weight") @ directions)
        return cross_entropy(logits, labels) + penalty * gradients.square().sum(1).mean()

    for penalty in GRADIENT_PENALTIES:
        head = fit_head(train, config, class_weights, partial(compute_loss, penalty), context.scorer)
        yield Candidate(head, {"penalty": penalty})


def fit_eraser(dataset: EmbeddingDataset) -> FeatureTransform:
    """Fit LEACE (Belrose et al., 2023): the smallest affine change that gives all attribute values the same mean.

    Groups have equal weight. With unweighted moments, the class correlation would reverse the shortcut.
    """
    weights = compute_balancing_weights(dataset.group_ids).astype(np.float32)
    mean = weights @ dataset.features
    centered = dataset.features - mean
    weighted = centered.T * weights
    shrinkage = ledoit_wolf_shrinkage(centered[:: 1 + len(dataset) // SHRINKAGE_SAMPLE_COUNT])
    covariance = shrunk_covariance((weighted @ centered).astype(float), max(shrinkage, MIN_SHRINKAGE))
    # The last value's column is redundant: it is the negative sum of the others.
    indicators = (dataset.attributes[:, None] == np.unique(dataset.attributes)[:-1]).astype(np.float32)
    cross_covariance = weighted @ indicators
    coefficients = np.linalg.solve(covariance, cross_covariance)
    coefficients = (coefficients @ np.linalg.pinv(cross_covariance.T @ coefficients)).astype(np.float32)
    return lambda features: features - (features - mean) @ coefficients @ cross_covariance.T


def fit_leace(context: MitigationContext) -> Candidates:
    """Train a class-balanced linear head on features from which LEACE has erased the attribute."""
    train = context.grouped_train
    erase = fit_eraser(train)
    erased_train = replace(train, features=erase(train.features))

    def predict_erased(head: Predictor, features: np.ndarray) -> np.ndarray:
        return head(erase(features))

    for config, settings in iterate_weight_decays(context):
        head = fit_head(erased_train, config, compute_balancing_weights(train.labels))
        yield Candidate(partial(predict_erased, head), settings)
