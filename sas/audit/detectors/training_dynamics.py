"""Detectors based on the training dynamics of a head. They require no group labels."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from sas.audit.clustering import cluster_logits_by_class
from sas.audit.dataset import TRAIN, EmbeddingDataset, NotApplicableError, group_indices
from sas.audit.detectors.base import DetectorContext, DetectorResult
from sas.audit.linear_probe import HeadTrainConfig, compute_gce_loss, fit_head
from sas.evaluation.estimates import compute_balancing_weights

GCE_FOLD_COUNT = 3
GCE_EPOCH_COUNT = 4
MAX_LISTED_SAMPLE_COUNT = 20


def detect_high_loss_samples(context: DetectorContext) -> DetectorResult:
    """List the training samples with the highest loss under a biased probe. Validate the ranking on labeled groups."""
    inputs = context.inputs
    train = context.training.train
    losses, error_mask = compute_gce_probe_losses(train, context.training.train_config)
    summary = (
        f"The probe misclassifies {error_mask.sum()} of {len(train)} training samples. "
        "A wrong label also causes a high loss."
    )
    reliance = context.reliance
    if reliance and reliance.associated and len(reliance.aligned) == len(inputs.class_names):
        aligned_values = np.array([inputs.value_names.index(name) for name in reliance.aligned.values()])
        conflict_mask = (train.attributes != aligned_values[train.labels])[train.has_attribute]
        labeled_error_mask = error_mask[train.has_attribute]
        if len(np.unique(conflict_mask)) == 2 and labeled_error_mask.any():
            summary += (
                " Its loss identifies conflicting samples with an AUROC of "
                f"{roc_auc_score(conflict_mask, losses[train.has_attribute]):.2f}, "
                f"and {conflict_mask[labeled_error_mask].mean():.0%} of its errors are conflicting samples."
            )
    table = [
        {
            "row": inputs.sample_names[context.split_indices[TRAIN][index]],
            "class": inputs.class_names[train.labels[index]],
            "loss": float(losses[index]),
            "wrong": bool(error_mask[index]),
        }
        for index in np.argsort(-losses, kind="stable")[:MAX_LISTED_SAMPLE_COUNT]
    ]
    return DetectorResult(None, summary, table)


def compute_gce_probe_losses(train: EmbeddingDataset, config: HeadTrainConfig) -> tuple[np.ndarray, np.ndarray]:
    """Compute each sample's out-of-fold cross-entropy under a biased probe (Nam et al., 2020), and the error mask."""
    if np.bincount(train.labels).min() < GCE_FOLD_COUNT:
        raise NotApplicableError(f"It requires {GCE_FOLD_COUNT} training samples in every class.")
    rng = np.random.default_rng(config.seed)
    fold_ids = np.empty(len(train), dtype=int)
    for indices in group_indices(train.labels):
        fold_ids[rng.permutation(indices)] = np.arange(len(indices)) % GCE_FOLD_COUNT
    logits = np.empty((len(train), config.class_count), np.float32)
    for fold in range(GCE_FOLD_COUNT):
        fold_mask = fold_ids == fold
        sample_weights = compute_balancing_weights(train.labels) * ~fold_mask
        fold_config = config.with_epochs(GCE_EPOCH_COUNT, int((~fold_mask).sum()))
        logits[fold_mask] = fit_head(train, fold_config, sample_weights, compute_gce_loss)(train.features)[fold_mask]
    return -log_softmax(logits, axis=1)[np.arange(len(train)), train.labels], logits.argmax(1) != train.labels


def detect_early_clusters(context: DetectorContext) -> DetectorResult:
    training = context.training
    return analyze_early_clusters(
        training.train, context.test, context.correct_mask, training.train_config, context.inputs.class_names
    )


def analyze_early_clusters(
    train: EmbeddingDataset,
    test: EmbeddingDataset,
    correct_mask: np.ndarray,
    config: HeadTrainConfig,
    class_names: Sequence[str],
) -> DetectorResult:
    """Cluster each class's logits after one epoch (SPARE; Yang et al., 2024), and report each cluster's accuracy.

    Args:
        train: The samples on which the head and the clusters are fitted.
        test: Held-out samples, each assigned to the nearest cluster of its class.
        correct_mask: The audited model's correctness on `test`.
        config: The head's optimizer settings.
        class_names: One name per class index.
    """
    early_head = fit_head(train, config.with_epochs(1, len(train)))
    test_logits = early_head(test.features)
    table = []
    for label, (indices, kmeans, silhouette) in enumerate(cluster_logits_by_class(train, early_head, config.seed)):
        class_mask = test.labels == label
        test_cluster_ids = kmeans.predict(test_logits[class_mask]) if class_mask.any() else np.empty(0)
        for cluster_id, size in enumerate(np.bincount(kmeans.labels_).tolist()):
            outcomes = correct_mask[class_mask][test_cluster_ids == cluster_id]
            table.append(
                {
                    "class": class_names[label],
                    "rows": size,
                    "share_of_class": size / len(indices),
                    "silhouette": silhouette,
                    "held_out_rows": len(outcomes),
                    "held_out_accuracy": float(outcomes.mean()) if len(outcomes) else None,
                }
            )
    summary = "k-means always finds clusters. A small one with low held-out accuracy may be a minority group."
    return DetectorResult(None, summary, table)
