"""Phase 1 of SSA (Nam et al., 2022): predict every sample's attribute from a few labeled samples."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sas.audit.config import PseudoLabelConfig
from sas.audit.dataset import EmbeddingDataset, Predictor, count_groups, group_indices, sample_stratified_mask
from sas.audit.linear_probe import Head, HeadTrainConfig, build_mlp, fit_head, make_worst_group_scorer


def predict_pseudo_attributes(
    unlabeled: EmbeddingDataset, labeled: EmbeddingDataset, shape: tuple[int, int], config: PseudoLabelConfig
) -> np.ndarray:
    """Predict each unlabeled sample's attribute with a predictor that was not trained on that sample.

    Args:
        unlabeled: Samples with class labels only.
        labeled: Samples with class and attribute labels.
        shape: (class_count, value_count).
        config: The number of folds and the training settings.

    Returns:
        Attribute value indices, shape (len(unlabeled),).
    """
    rng = np.random.default_rng(config.seed)
    validation_mask = sample_stratified_mask(labeled.group_ids, config.dl_val_fraction, rng)
    train = labeled[~validation_mask]
    validation = labeled[validation_mask] if validation_mask.any() else train
    order = rng.permutation(len(unlabeled))
    fold_ids = np.arange(len(order)) % config.K
    attributes = np.empty(len(unlabeled), dtype=np.int64)
    for fold in range(min(config.K, len(order))):
        pool = unlabeled[order[fold_ids != fold][: config.threshold_update_max_items]]
        predict = _fit_attribute_predictor(pool, train, validation, shape, config, config.seed * config.K + fold)
        fold_indices = order[fold_ids == fold]
        attributes[fold_indices] = predict(unlabeled.features[fold_indices]).argmax(1)
    return attributes


def select_confident_samples(
    pseudo_labeled: EmbeddingDataset, confidences: np.ndarray, labeled_counts: np.ndarray, threshold: float
) -> np.ndarray:
    """Select each group's most confident pseudo-labels, until its size equals that of the smallest group.

    Args:
        pseudo_labeled: Samples with predicted attributes.
        confidences: The probability of each predicted attribute, shape (sample_count,).
        labeled_counts: Labeled samples per group, shape (class_count, value_count).
        threshold: The confidence from which a pseudo-label counts toward the smallest group's size. Labeled samples
            alone cannot identify that group when they are balanced.

    Returns:
        Indices into `pseudo_labeled`.
    """
    available_counts = labeled_counts + count_groups(pseudo_labeled, labeled_counts.shape, confidences >= threshold)
    quotas = np.maximum(available_counts[labeled_counts > 0].min() - labeled_counts, 0).astype(int)
    selected_indices = [np.empty(0, dtype=np.int64)]
    for indices in group_indices(pseudo_labeled.group_ids):
        quota = quotas[pseudo_labeled.labels[indices[0]], pseudo_labeled.attributes[indices[0]]]
        selected_indices.append(indices[np.argsort(-confidences[indices], kind="stable")][:quota])
    return np.concatenate(selected_indices)


def _fit_attribute_predictor(
    pool: EmbeddingDataset,
    train: EmbeddingDataset,
    validation: EmbeddingDataset,
    shape: tuple[int, int],
    config: PseudoLabelConfig,
    seed: int,
) -> Head:
    """Train on the attributes of `train` and on confident pseudo-labels of the unlabeled `pool`."""
    value_count = shape[1]
    labeled_counts = count_groups(train, shape)
    pool_features = torch.from_numpy(pool.features)
    scorer = make_worst_group_scorer(replace(validation, labels=validation.attributes), validation.group_ids)
    selected_indices = torch.empty(0, dtype=torch.long)
    pseudo_labels = torch.empty(0, dtype=torch.long)

    def update_pseudo_labels_and_score(predict: Predictor) -> float:
        nonlocal selected_indices, pseudo_labels
        probabilities = softmax(predict(pool.features), axis=1)
        pseudo_labeled = replace(pool, attributes=probabilities.argmax(1))
        selected_indices = torch.from_numpy(
            select_confident_samples(pseudo_labeled, probabilities.max(1), labeled_counts, config.tau_gmin)
        )
        pseudo_labels = torch.from_numpy(pseudo_labeled.attributes)
        return scorer(predict)

    def compute_loss(model: nn.Module, features: Tensor, attributes: Tensor, indices: Tensor) -> Tensor:
        if not len(selected_indices):
            return cross_entropy(model(features), attributes)
        pool_indices = selected_indices[torch.randint(len(selected_indices), indices.shape)]
        logits = model(torch.cat([features, pool_features.index_select(0, pool_indices)]))
        # Both halves have the same size, so one forward pass gives the sum of their mean losses.
        targets = torch.cat([attributes, pseudo_labels[pool_indices]])
        return cross_entropy(logits, targets, reduction="sum") / len(indices)

    train_config = HeadTrainConfig(
        class_count=value_count,
        steps=config.T,
        batch_size=config.batch_size,
        learning_rate=config.lr,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        validation_interval=config.threshold_update_every,
        seed=seed,
    )
    model = None
    if config.hidden_dim:
        model = build_mlp(train.features.shape[1], config.hidden_dim, value_count, seed, config.dropout)
    return fit_head(
        replace(train, labels=train.attributes),
        train_config,
        compute_loss=compute_loss,
        scorer=update_pseudo_labels_and_score,
        model=model,
    )
