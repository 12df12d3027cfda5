"""Per-class clustering of logits, for SPARE's detector and mitigation."""

from collections.abc import Iterator

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

from sas.audit.dataset import EmbeddingDataset, Predictor, group_indices

MAX_CLUSTER_COUNT = 5
SILHOUETTE_SAMPLE_COUNT = 1000


def cluster_logits_by_class(
    dataset: EmbeddingDataset, predict: Predictor, seed: int
) -> Iterator[tuple[np.ndarray, KMeans, float]]:
    """Yield each class's sample indices, the k-means fit with the best silhouette score, and that score."""
    logits = predict(dataset.features)
    for indices in group_indices(dataset.labels):
        points = logits[indices]
        best_kmeans = KMeans(1, n_init=1).fit(points)
        best_score = 0.0
        subset = np.random.default_rng(seed).permutation(len(points))[:SILHOUETTE_SAMPLE_COUNT]
        distinct_count = len(np.unique(points[subset], axis=0))
        for cluster_count in range(2, min(MAX_CLUSTER_COUNT + 1, distinct_count)):
            kmeans = KMeans(cluster_count, n_init=1, random_state=seed).fit(points)
            cluster_ids = kmeans.labels_[subset]
            score = float(silhouette_score(points[subset], cluster_ids)) if len(np.unique(cluster_ids)) > 1 else 0.0
            if score > best_score:
                best_kmeans = kmeans
                best_score = score
        yield indices, best_kmeans, best_score
