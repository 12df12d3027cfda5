"""Out-of-fold predictions, with which training samples can serve as held-out samples."""

import numpy as np

from sas.audit.dataset import EmbeddingDataset
from sas.audit.linear_probe import HeadTrainConfig, fit_head

FOLD_COUNT = 5


def predict_out_of_fold(train: EmbeddingDataset, cluster_ids: np.ndarray, config: HeadTrainConfig) -> np.ndarray:
    """Predict each sample that has an attribute with an ERM head that was not trained on the sample's cluster.

    Args:
        train: Standardized training samples.
        cluster_ids: Copies and samples of one subject have the same id, shape (sample_count,).
        config: The settings of the audited head.

    Returns:
        Class indices, shape (sample_count,), with -1 for the samples that were not predicted.
    """
    clusters = np.random.default_rng(config.seed).permutation(np.unique(cluster_ids[train.has_attribute]))
    predictions = np.full(len(train), -1)
    for fold_clusters in np.array_split(clusters, FOLD_COUNT):
        fold_mask = np.isin(cluster_ids, fold_clusters)
        if fold_mask.any() and not fold_mask.all():
            head = fit_head(train, config, sample_weights=(~fold_mask).astype(float))
            predictions[fold_mask] = head(train.features[fold_mask]).argmax(1)
    return predictions
