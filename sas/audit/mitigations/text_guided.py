"""Inference-time mitigations that use attribute texts instead of group labels."""

from dataclasses import replace

import numpy as np
from scipy.linalg import orth
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from sas.audit.dataset import NotApplicableError, Predictor, compute_group_means
from sas.audit.linear_probe import fit_head, standardize_features
from sas.audit.mitigations.base import Candidate, Candidates, MitigationContext
from sas.audit.prompts import PromptEmbeddings
from sas.evaluation.estimates import compute_balancing_weights

CALIBRATION_WEIGHT = 1000.0
RANK_TOLERANCE = 1e-4  # relative to the largest singular value; embeddings are float32


def require_prompts(context: MitigationContext, needs_spurious: bool = False) -> PromptEmbeddings:
    """Return `context.prompts`. Raise `NotApplicableError` if they, or required spurious attributes, are missing."""
    if context.prompts is None:
        raise NotApplicableError("It requires a text encoder. Audit a dataset or a run instead of embeddings.")
    if needs_spurious and not context.prompts.spurious_mask.any():
        raise NotApplicableError(
            "It requires spurious attribute texts. Give attributes=FILE, or audit a run that found some."
        )
    return context.prompts


def fit_zero_shot(context: MitigationContext) -> Candidates:
    class_embeddings = require_prompts(context).classes
    yield Candidate(lambda features: context.get_normalized_embeddings(features) @ class_embeddings.T)


def fit_text_projection(context: MitigationContext) -> Candidates:
    """Calibrate the class texts on prompt pairs, and project out the spurious directions (Chuang et al., 2023)."""
    prompts = require_prompts(context, needs_spurious=True)
    basis = orth(prompts.concepts[prompts.spurious_mask.any(0)].T, RANK_TOLERANCE)
    class_count, attribute_count, dimension = prompts.pairs.shape
    centered = (prompts.pairs - prompts.pairs.mean(1, keepdims=True)).reshape(-1, dimension)
    # The mean outer product of the differences between two prompts of one class.
    difference_moment = 2 * centered.T @ centered / (class_count * max(attribute_count - 1, 1))
    calibrated = np.linalg.solve(np.eye(dimension) + CALIBRATION_WEIGHT * difference_moment, prompts.classes.T).T
    class_embeddings = normalize(calibrated - calibrated @ basis @ basis.T).astype(np.float32)
    yield Candidate(lambda features: context.get_normalized_embeddings(features) @ class_embeddings.T)


def fit_roboshot(context: MitigationContext) -> Candidates:
    """Remove the spurious text directions from image embeddings, and double the core ones (Adila et al., 2024)."""
    prompts = require_prompts(context, needs_spurious=True)

    def compute_difference_basis(concept_masks: np.ndarray) -> np.ndarray:
        means = np.array([prompts.concepts[mask].mean(0) if mask.any() else prompts.neutral for mask in concept_masks])
        return orth((means[1:] - means[0]).T, RANK_TOLERANCE)

    spurious_basis = compute_difference_basis(prompts.spurious_mask)
    core_basis = compute_difference_basis(prompts.core_mask)

    def predict(features: np.ndarray) -> np.ndarray:
        embeddings = context.get_normalized_embeddings(features)
        embeddings -= embeddings @ spurious_basis @ spurious_basis.T
        return (embeddings + embeddings @ core_basis @ core_basis.T) @ prompts.classes.T

    yield Candidate(predict)


def fit_concept_intervention(context: MitigationContext, decorrelate: bool = False) -> Candidates:
    """Train a head on concept scores, then set the spurious scores to their class-balanced mean at inference.

    With `decorrelate`, also subtract from the other scores their within-class regression on the spurious scores.
    """
    prompts = require_prompts(context, needs_spurious=True)
    train = context.train
    concepts = np.concatenate([prompts.concepts, prompts.classes])
    # Class names, and concepts that are core attributes of any class, are never intervened on.
    spurious_indices = np.flatnonzero(prompts.spurious_mask.any(0) & ~prompts.core_mask.any(0))
    spurious_count = len(spurious_indices)
    if not spurious_count:
        raise NotApplicableError("Every spurious attribute is a core attribute of another class.")

    def compute_concept_scores(features: np.ndarray) -> np.ndarray:
        return context.get_normalized_embeddings(features) @ concepts.T

    scaler, (train_scores,) = standardize_features(replace(train, features=compute_concept_scores(train.features)))
    head = fit_head(train_scores, context.train_config, compute_balancing_weights(train.labels))
    class_means = compute_group_means(train.labels, train_scores.features)
    residuals = train_scores.features - class_means[train.labels]

    def build_predictor(concept_indices: np.ndarray) -> Predictor:
        effects = np.zeros((len(concept_indices), len(concepts)), np.float32)
        if decorrelate:
            effects[:] = Ridge().fit(residuals[:, concept_indices], residuals).coef_.T
        effects[:, concept_indices] = np.eye(len(concept_indices))

        def predict(features: np.ndarray) -> np.ndarray:
            scores = scaler.transform(compute_concept_scores(features))
            return head(scores - (scores - class_means.mean(0))[:, concept_indices] @ effects)

        return predict

    note = ""
    if context.validation:  # these scores are only reported; they select nothing
        random_indices = context.create_rng().permutation(len(concepts))
        curve = []
        for concept_count in sorted({1, (spurious_count + 1) // 2, spurious_count}):
            spurious_score = context.scorer(build_predictor(spurious_indices[:concept_count]))
            random_score = context.scorer(build_predictor(random_indices[:concept_count]))
            curve.append(f"{concept_count}: {spurious_score:.0%} ({random_score:.0%})")
        note = f"Worst validation accuracy by number of concepts changed (random concepts): {', '.join(curve)}."
    yield Candidate(build_predictor(spurious_indices), {"concepts_changed": spurious_count}, note)
