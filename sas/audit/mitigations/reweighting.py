"""Mitigations that change the weight of each sample in the loss."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sas.audit.dataset import EmbeddingDataset, NotApplicableError, Predictor, group_indices, sample_stratified_mask
from sas.audit.linear_probe import (
    build_linear_head,
    compute_gce_loss,
    fit_group_dro_head,
    fit_head,
    make_worst_group_scorer,
)
from sas.audit.mitigations.base import Candidate, Candidates, MitigationContext, iterate_weight_decays
from sas.evaluation.estimates import compute_balancing_weights

JTT_EPOCH_COUNTS = (1, 2, 5, 10)
JTT_UPWEIGHTS = (5, 20, 50, 100)
LFF_EMA_DECAY = 0.7
DFR_INVERSE_PENALTIES = (0.01, 0.03, 0.07, 0.1, 0.3, 0.7, 1.0)
DFR_SUBSAMPLE_COUNT = 20
DFR_SUBSAMPLES_PER_FOLD = 3
MAX_DFR_SUBSAMPLE_SIZE = 2000  # larger subsamples cost more than they improve the average
AFR_HOLDOUT_FRACTION = 0.2
AFR_PENALTIES = (0.2, 0.0)
AFR_GAMMAS = (1, 2, 4, 8, 16)


def fit_group_dro(context: MitigationContext) -> Candidates:
    if not context.train.has_attribute.any():
        raise NotApplicableError("No training sample has a group. See SSA, which is Group DRO on pseudo-labels.")
    yield from _fit_group_dro_heads(context, context.grouped_train)


def fit_ssa(context: MitigationContext) -> Candidates:
    """Train Group DRO with every training attribute pseudo-labeled from the validation samples (Nam et al., 2022)."""
    if context.train.has_attribute.any():
        train = context.fill_unknown_attributes(context.train.drop_attributes())
    else:
        train = context.grouped_train  # the same pseudo-labels, cached
    yield from _fit_group_dro_heads(context, train)


def _fit_group_dro_heads(context: MitigationContext, train: EmbeddingDataset) -> Candidates:
    for config, settings in iterate_weight_decays(context):
        head, _ = fit_group_dro_head(train, config, context.scorer)
        yield Candidate(head, settings)


def fit_jtt(context: MitigationContext) -> Candidates:
    """Upweight the errors of a first head when training a second (Just Train Twice; Liu et al., 2021)."""
    train = context.train
    config = replace(context.train_config, weight_decay=0.1)
    for epoch_count in JTT_EPOCH_COUNTS:
        error_mask = ~train.get_correct_mask(fit_head(train, config.with_epochs(epoch_count, len(train))))
        if not error_mask.any():
            note = "The first head has no training errors, so no sample was upweighted."
            yield Candidate(fit_head(train, config, scorer=context.scorer), {"epochs": epoch_count}, note)
            return
        balancing_upweight = max(1, round(1 / error_mask.mean() - 1))
        for upweight in JTT_UPWEIGHTS if context.labeled_validation else (balancing_upweight,):
            head = fit_head(train, config, np.where(error_mask, upweight, 1), scorer=context.scorer)
            yield Candidate(head, {"epochs": epoch_count, "upweight": upweight})


class _LffModel(nn.Module):
    def __init__(self, dimension: int, class_count: int) -> None:
        super().__init__()
        self.biased = build_linear_head(dimension, class_count)
        self.debiased = build_linear_head(dimension, class_count)

    def forward(self, features: Tensor) -> Tensor:
        return self.debiased(features)


def fit_lff(context: MitigationContext) -> Candidates:
    """Weight each sample by its relative difficulty for a biased head (Learning from Failure; Nam et al., 2020)."""
    train = context.train
    class_count = context.train_config.class_count
    network = _LffModel(train.features.shape[1], class_count)
    average_losses = torch.zeros(2, len(train))  # of the biased and the debiased head
    seen_mask = torch.zeros(len(train), dtype=torch.bool)
    train_labels = torch.from_numpy(train.labels).expand(2, -1)

    def compute_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        heads = network.biased, network.debiased
        losses = torch.stack([cross_entropy(head(features), labels, reduction="none") for head in heads])
        updated_losses = LFF_EMA_DECAY * average_losses[:, indices] + (1 - LFF_EMA_DECAY) * losses
        average_losses[:, indices] = torch.where(seen_mask[indices], updated_losses, losses).detach()
        seen_mask[indices] = True
        class_maxima = torch.zeros(2, class_count).scatter_reduce(1, train_labels, average_losses, "amax")
        relative_losses = average_losses[:, indices] / class_maxima[:, labels].clamp(min=1e-8)
        weights = relative_losses[0] / (relative_losses.sum(0) + 1e-8)
        return compute_gce_loss(network.biased, features, labels, indices) + (weights * losses[1]).mean()

    # SGD replaces Adam, at whose published learning rate low-dimensional linear heads underfit.
    config = replace(context.train_config, batch_size=256)
    yield Candidate(fit_head(train, config, compute_loss=compute_loss, scorer=context.scorer, model=network))


def fit_dfr(context: MitigationContext) -> Candidates:
    """Average sparse heads on group-balanced validation subsamples (DFR; Kirichenko et al., 2023)."""
    validation = context.require_conflicting_validation()
    rng = context.create_rng()
    has_every_class = len(np.unique(validation.labels)) == context.train_config.class_count
    if not has_every_class or np.bincount(validation.group_ids).min() < 2:
        raise NotApplicableError(
            "It requires validation samples with groups: in every class, and at least 2 per group."
        )
    holdout_mask = sample_stratified_mask(validation.group_ids, 0.5, rng)
    tuning_train = validation[~holdout_mask]
    scorer = make_worst_group_scorer(validation[holdout_mask], validation[holdout_mask].group_ids)
    inverse_penalty = max(
        DFR_INVERSE_PENALTIES, key=lambda value: scorer(_average_sparse_heads(tuning_train, value, 1, rng))
    )
    predict = _average_sparse_heads(validation, inverse_penalty, DFR_SUBSAMPLE_COUNT, rng)
    correct_mask = np.empty(len(validation), dtype=bool)
    for fold_mask in (holdout_mask, ~holdout_mask):
        fold_predict = _average_sparse_heads(validation[~fold_mask], inverse_penalty, DFR_SUBSAMPLES_PER_FOLD, rng)
        correct_mask[fold_mask] = validation[fold_mask].get_correct_mask(fold_predict)
    yield Candidate(predict, {"inverse_penalty": inverse_penalty}, out_of_fold_correct_mask=correct_mask)


def _average_sparse_heads(
    dataset: EmbeddingDataset, inverse_penalty: float, subsample_count: int, rng: np.random.Generator
) -> Predictor:
    indices_by_group = group_indices(dataset.group_ids)
    group_size = min(*map(len, indices_by_group), max(1, MAX_DFR_SUBSAMPLE_SIZE // len(indices_by_group)))
    classes = np.unique(dataset.labels)
    weights = np.zeros((dataset.features.shape[1], len(classes)), np.float32)
    bias = np.zeros(len(classes), np.float32)
    for _ in range(subsample_count):
        selections = [rng.choice(indices, group_size, replace=False) for indices in indices_by_group]
        subsample = dataset[np.concatenate(selections)]
        # One-vs-rest, as in the official code. With two classes, the first logit is 0.
        for label in classes if len(classes) > 2 else classes[1:]:
            model = LogisticRegression(alpha=1 / inverse_penalty, l1_ratio=1)
            model.fit(subsample.features, subsample.labels == label)
            weights[:, label] += model.coef_[0] / subsample_count
            bias[label] += model.intercept_[0] / subsample_count
    return lambda features: features @ weights + bias


def fit_afr(context: MitigationContext) -> Candidates:
    """Fine-tune a head on held-out samples, upweighting those with a low probability (AFR; Qiu et al., 2023)."""
    holdout_mask = sample_stratified_mask(context.train.labels, AFR_HOLDOUT_FRACTION, context.create_rng())
    if not holdout_mask.any():
        raise NotApplicableError("It requires a class with at least 3 training samples, to hold out a fifth of them.")
    initial_head = fit_head(context.train[~holdout_mask], context.train_config)
    holdout = context.train[holdout_mask]
    probabilities = softmax(initial_head(holdout.features), axis=1)[np.arange(len(holdout)), holdout.labels]
    config = replace(context.train_config, learning_rate=0.01, momentum=0.0, weight_decay=0.0, max_grad_norm=1.0)

    def compute_loss(penalty: float, model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        pairs = zip(model.parameters(), initial_head.model.parameters(), strict=True)
        squared_distance = sum((current - initial.detach()).square().sum() for current, initial in pairs)
        return cross_entropy(model(features), labels) + penalty * squared_distance

    for penalty in AFR_PENALTIES:
        for gamma in AFR_GAMMAS:
            sample_weights = np.exp(-gamma * probabilities) * compute_balancing_weights(holdout.labels)
            model = deepcopy(initial_head.model)
            head = fit_head(holdout, config, sample_weights, partial(compute_loss, penalty), context.scorer, model)
            yield Candidate(head, {"gamma": gamma, "pull": penalty})
