"""Baselines, and mitigations that resample or augment the training data."""

from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sas.audit.clustering import cluster_logits_by_class
from sas.audit.dataset import (
    UNKNOWN,
    EmbeddingDataset,
    NotApplicableError,
    compute_group_means,
    concatenate_datasets,
    encode_pairs,
    group_indices,
)
from sas.audit.inputs import ImageAccessor
from sas.audit.linear_probe import Head, fit_head
from sas.audit.masks import expand_to_bounding_boxes, fill_masks
from sas.audit.mitigations.base import Candidate, Candidates, MitigationContext, fit_weighted_heads
from sas.evaluation.estimates import compute_balancing_weights
from sas.utils.progress import track_progress

SWAPS_PER_IMAGE = 2
MAX_SWAP_COUNT = 2000
SWAP_BATCH_SIZE = 16
WELL_SEPARATED_SILHOUETTE = 0.9
IRM_PENALTIES = (100.0, 10.0, 1.0)


def fit_erm(context: MitigationContext) -> Candidates:
    yield Candidate(context.erm_head)


def fit_class_balanced(context: MitigationContext) -> Candidates:
    yield Candidate(fit_head(context.train, context.train_config, compute_balancing_weights(context.train.labels)))


def fit_group_balanced(context: MitigationContext) -> Candidates:
    train = context.grouped_train
    yield from fit_weighted_heads(context, train, compute_balancing_weights(train.group_ids))


def fit_cluster_balanced(context: MitigationContext) -> Candidates:
    """Upsample the small clusters of a head's logits after one epoch (SPARE; Yang et al., 2024)."""
    train = context.train
    early_head = fit_head(train, context.train_config.with_epochs(1, len(train)))
    sample_weights = np.empty(len(train))
    for indices, kmeans, silhouette in cluster_logits_by_class(train, early_head, context.train_config.seed):
        exponent = -1.0 if silhouette >= WELL_SEPARATED_SILHOUETTE else -2.0
        weights = np.bincount(kmeans.labels_)[kmeans.labels_] ** exponent
        sample_weights[indices] = weights / weights.sum()
    yield from fit_weighted_heads(context, train, sample_weights)


def embed_background_swaps(
    images: ImageAccessor, train_indices: np.ndarray, labels: np.ndarray, fill_color: np.ndarray, seed: int
) -> EmbeddingDataset:
    """Embed training foregrounds composited onto backgrounds that are drawn equally from all classes.

    Args:
        images: An accessor with `load_foreground_masks`.
        train_indices: The samples that provide foregrounds and backgrounds.
        labels: The class indices of all samples.
        fill_color: The RGB color that covers each background's original foreground.
        seed: Seeds the pairing.
    """
    load_masks = images.load_foreground_masks
    assert load_masks
    rng = np.random.default_rng(seed)
    foreground_indices = rng.permutation(np.repeat(train_indices, SWAPS_PER_IMAGE))[:MAX_SWAP_COUNT]
    swap_count = len(foreground_indices)
    background_indices = rng.choice(train_indices, swap_count, p=compute_balancing_weights(labels[train_indices]))
    embeddings = []
    with track_progress("Swapping backgrounds", swap_count) as advance:
        for pairs in batched(np.c_[foreground_indices, background_indices], SWAP_BATCH_SIZE, strict=False):
            foreground_batch, background_batch = np.transpose(pairs)
            boxes = expand_to_bounding_boxes(load_masks(background_batch))
            backgrounds = fill_masks(images.load(background_batch), boxes, fill_color)
            composites = np.where(load_masks(foreground_batch)[..., None], images.load(foreground_batch), backgrounds)
            embeddings.append(images.embed(composites))
            advance(len(pairs))
    return EmbeddingDataset(np.concatenate(embeddings), labels[foreground_indices], np.full(swap_count, UNKNOWN))


def fit_background_swap(context: MitigationContext) -> Candidates:
    """Train a class-balanced head on the training images and their background swaps."""
    if context.swapped is None:
        raise NotApplicableError("It requires foreground masks. Audit a dataset or a run, with masks=DIRECTORY.")
    train = concatenate_datasets(context.train, context.swapped)
    # Within a class, the swaps have half the weight, or a few hundred would have no effect on a large dataset.
    is_swap = np.arange(len(train)) >= len(context.train)
    weights = compute_balancing_weights(encode_pairs(train.labels, is_swap.astype(int)))
    yield Candidate(fit_head(train, context.train_config, weights / np.bincount(train.labels, weights)[train.labels]))


def fit_embedding_swap(context: MitigationContext) -> Candidates:
    """Translate each embedding from its group's mean to the mean of a random group of its class, then train."""
    train = context.grouped_train
    rng = context.create_rng()
    group_ids = train.group_ids
    target_ids = np.empty(len(train), dtype=int)
    for indices in group_indices(train.labels):
        target_ids[indices] = rng.choice(np.unique(group_ids[indices]), len(indices))
    group_means = compute_group_means(group_ids, train.features)
    translated = replace(train, features=train.features + group_means[target_ids] - group_means[group_ids])
    yield from fit_weighted_heads(context, translated, compute_balancing_weights(train.labels))


def compute_scale_gradients(logits: Tensor, labels: Tensor) -> Tensor:
    """Differentiate each sample's cross-entropy with respect to a logit multiplier at 1. Returns (sample_count,)."""
    return (logits.softmax(1) * logits).sum(1) - logits.gather(1, labels[:, None])[:, 0]


def fit_eiil_irm(context: MitigationContext) -> Candidates:
    """Infer two environments with EIIL (Creager et al., 2021), then train with IRM.

    The exact optimum of EIIL's objective splits the samples by the sign of `compute_scale_gradients`.
    """
    train = context.train
    # A converged head fits nearly every training sample, which would leave one environment empty.
    reference_head = fit_head(train, replace(context.train_config.with_epochs(1, len(train)), weight_decay=0.1))
    reference_logits = torch.from_numpy(reference_head(train.features))
    environments = compute_scale_gradients(reference_logits, torch.from_numpy(train.labels)) > 0
    if environments.all() or not environments.any():
        raise NotApplicableError("EIIL assigns all training samples to one environment, and IRM requires two.")
    for penalty in IRM_PENALTIES:
        warmup_head = _fit_irm(context, environments, 1.0)
        head = _fit_irm(context, environments, penalty, warmup_head.model)
        is_collapsed = len(np.unique(head(context.validation.features).argmax(1))) < 2
        yield Candidate(head, {"penalty": penalty}, "IRM collapsed: it predicts one class." if is_collapsed else "")


def _fit_irm(context: MitigationContext, environments: Tensor, penalty: float, model: nn.Module | None = None) -> Head:
    def compute_loss(model: nn.Module, features: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        logits = model(features)
        # The product of the means of two half-batches is an unbiased estimate of an environment's squared mean.
        half_ids = 2 * environments[indices] + torch.arange(len(indices)) % 2
        sums = torch.zeros(4).index_add(0, half_ids, compute_scale_gradients(logits, labels))
        means = (sums / half_ids.bincount(minlength=4).clamp(min=1)).view(2, 2)
        return cross_entropy(logits, labels) + penalty * (means[:, 0] * means[:, 1]).mean()

    config = replace(context.train_config.with_adam(), steps=max(1, context.train_config.steps // 2))
    sample_weights = compute_balancing_weights(environments.long().numpy())
    return fit_head(context.train, config, sample_weights, compute_loss, context.scorer, model)
