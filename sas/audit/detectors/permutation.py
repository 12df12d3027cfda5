"""Permutation importance of subspaces of the embedding space."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sas.audit.dataset import EmbeddingDataset, NotApplicableError, Predictor
from sas.audit.detectors.base import DetectorContext, DetectorResult
from sas.audit.mitigations.base import compute_attribute_directions

REPEAT_COUNT = 5
MAX_SAMPLE_COUNT = 5000


def detect_important_directions(context: DetectorContext) -> DetectorResult:
    """Rank the attribute's subspace and each concept's direction by their importance to the ERM head."""
    training = context.training
    bases = {}
    for name, concept in context.concept_embeddings.items():
        # A concept score is linear in the standardized features, along the text embedding times the feature scales.
        direction = (concept * training.scaler.scale_).astype(np.float32)
        bases[name] = direction[:, None] / np.linalg.norm(direction)
    try:
        bases["attribute direction"] = compute_attribute_directions(training.get_attribute_examples(training.train))
    except NotApplicableError as error:
        if not bases:
            raise NotApplicableError(f"{error} Attribute texts (attributes=FILE) can replace groups.") from error
    return compute_permutation_importance(training.erm_head, context.test, bases, context.config.seed)


def compute_permutation_importance(
    predict: Predictor, dataset: EmbeddingDataset, bases: Mapping[str, np.ndarray], seed: int = 0
) -> DetectorResult:
    """Permute the samples' coordinates in each subspace jointly, and measure the change in the predictions.

    Args:
        predict: Maps features to logits.
        dataset: Held-out samples.
        bases: Orthonormal bases of shape (dimension, rank), by name. Columns of the identity select features.
        seed: Seeds the subsample and the permutations.
    """
    rng = np.random.default_rng(seed)
    dataset = dataset[np.sort(rng.permutation(len(dataset))[:MAX_SAMPLE_COUNT])]
    predictions = predict(dataset.features).argmax(1)
    table: list[dict[str, Any]] = []
    for name, basis in bases.items():
        coordinates = dataset.features @ basis
        permuted = [
            dataset.features + (rng.permutation(coordinates) - coordinates) @ basis.T for _ in range(REPEAT_COUNT)
        ]
        permuted_predictions = predict(np.concatenate(permuted, dtype=np.float32)).argmax(1).reshape(REPEAT_COUNT, -1)
        accuracy_drop = (predictions == dataset.labels).mean() - (permuted_predictions == dataset.labels).mean()
        changed_fraction = (permuted_predictions != predictions).mean()
        table.append({"shuffled": name, "accuracy_drop": float(accuracy_drop), "changed": float(changed_fraction)})
    table.sort(key=lambda row: -row["accuracy_drop"])
    top_row = max(table, key=lambda row: row["changed"])
    summary = (
        f"Permuting '{top_row['shuffled']}' changes the most predictions: {top_row['changed']:.0%}. "
        "Accuracy drops only if the permuted direction correlates with the class in the held-out samples."
    )
    return DetectorResult(None, summary, table)
