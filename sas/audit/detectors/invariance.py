"""A permutation test of conditional independence: given the class, does a score depend on the environment?"""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array

from sas.audit.dataset import TEST, UNKNOWN, NotApplicableError, compute_group_means, encode_pairs, group_indices
from sas.audit.detectors.base import DetectorContext, DetectorResult, compute_log_odds
from sas.errors import format_truncated_list

# With more than 49 scores, no p-value from 999 permutations could pass Holm's correction. MAX_CONCEPT_COUNT is lower.
PERMUTATION_COUNT = 999
SIGNIFICANCE_LEVEL = 0.05
MAX_SAMPLE_COUNT = 10_000


def detect_environment_dependence(context: DetectorContext) -> DetectorResult:
    """Test the audited model's output and each concept score."""
    inputs = context.inputs
    environments = context.test.attributes
    if inputs.environments is not None:
        environments = inputs.environments[context.split_indices[TEST]]
    indices = context.training.create_rng().permutation(np.flatnonzero(environments != UNKNOWN))[:MAX_SAMPLE_COUNT]
    if not len(indices):
        raise NotApplicableError("It requires held-out samples with `groups` or `environments`.")
    test = context.test[indices]
    if inputs.predictions is None:
        scores = {"the model's margin": compute_log_odds(context.training.erm_head(test.features), test.labels)}
    else:
        scores = {"the model's correctness": context.correct_mask[indices]}
    embeddings = context.training.get_normalized_embeddings(test.features)
    scores |= {name: embeddings @ concept for name, concept in context.concept_embeddings.items()}
    return run_invariance_test(scores, test.labels, environments[indices], context.config.seed)


def run_invariance_test(
    scores: Mapping[str, np.ndarray], labels: np.ndarray, environments: np.ndarray, seed: int = 0
) -> DetectorResult:
    """Test each score by permuting it within classes, so that a shift in class frequencies alone is not flagged.

    Args:
        scores: Arrays of shape (sample_count,), by name.
        labels: Class indices, shape (sample_count,).
        environments: Environment indices, shape (sample_count,).
        seed: Seeds the permutations.
    """
    names = list(scores)
    score_matrix = np.stack(list(scores.values()), axis=1).astype(float)
    cell_ids = encode_pairs(labels, environments)
    indices_by_class = group_indices(labels)
    if cell_ids.max(initial=-1) + 1 == len(indices_by_class):
        raise NotApplicableError("It requires a class with held-out samples in two environments or groups.")
    centered = score_matrix - compute_group_means(labels, score_matrix)[np.unique(labels, return_inverse=True)[1]]
    cell_matrix = csr_array((np.bincount(cell_ids)[cell_ids] ** -0.5, (cell_ids, np.arange(len(cell_ids)))))

    def compute_between_cell_sum_of_squares(values: np.ndarray) -> np.ndarray:
        return np.square(cell_matrix @ values).sum(0)

    rng = np.random.default_rng(seed)
    permutation = np.arange(len(labels))
    observed = compute_between_cell_sum_of_squares(centered)
    exceedance_counts = np.ones(len(names))
    for _ in range(PERMUTATION_COUNT):
        for indices in indices_by_class:
            permutation[indices] = rng.permutation(indices)
        exceedance_counts += compute_between_cell_sum_of_squares(centered[permutation]) >= observed * (1 - 1e-9)
    p_values = _apply_holm_correction(exceedance_counts / (PERMUTATION_COUNT + 1))
    explained = observed / np.maximum(np.square(centered).sum(0), 1e-30)
    ranking = np.argsort(-explained, kind="stable")
    table = [
        {"score": names[index], "variance_explained": float(explained[index]), "p": float(p_values[index])}
        for index in ranking
    ]
    if dependent_names := [f"'{names[index]}'" for index in ranking if p_values[index] <= SIGNIFICANCE_LEVEL]:
        summary = f"Within classes, these scores depend on the environment: {format_truncated_list(dependent_names)}."
        return DetectorResult(True, f"{summary} A hard subgroup also has that effect.", table)
    return DetectorResult(False, "Within classes, no score was found to depend on the environment.", table)


def _apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
