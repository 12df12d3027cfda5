"""The selection of one mitigation on validation data, and the export of its head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from sklearn.preprocessing import StandardScaler

from sas.audit.dataset import EmbeddingDataset, Predictor, compute_group_means
from sas.audit.mitigations.base import Candidate
from sas.audit.mitigations.registry import MITIGATIONS, HeadInput
from sas.audit.reliance import Reliance
from sas.audit.results import Recommendation

HEAD_FILE_NAME = "head.npz"


@dataclass(frozen=True)
class SelectionSet:
    """Validation samples, with conflicting groups, on which the mitigations are compared."""

    dataset: EmbeddingDataset  # standardized
    audited_correct_mask: np.ndarray
    criterion: str

    def compute_score(self, correct_mask: np.ndarray) -> tuple[float, float]:
        """Compute the worst-group accuracy and, to break ties, the group-mean accuracy, in percent."""
        accuracies = 100 * compute_group_means(self.dataset.group_ids, correct_mask)
        return float(accuracies.min()), float(accuracies.mean())


def select_mitigation(candidates: Mapping[str, Candidate], selection: SelectionSet) -> Recommendation | None:
    """Select the linear mitigation with the best validation score. Return None if `candidates` has no linear one."""
    scores = {}
    for name, candidate in candidates.items():
        if MITIGATIONS[name].head_input:
            correct_mask = candidate.out_of_fold_correct_mask
            if correct_mask is None:
                correct_mask = selection.dataset.get_correct_mask(candidate.predict)
            scores[name] = selection.compute_score(correct_mask)
    if not scores:
        return None
    name = max(scores, key=scores.__getitem__)
    return Recommendation(
        mitigation=name,
        criterion=selection.criterion,
        validation_scores={name: worst_group for name, (worst_group, _) in scores.items()},
        audited_validation_score=selection.compute_score(selection.audited_correct_mask)[0],
        head=HEAD_FILE_NAME,
    )


def describe_next_step(reliance: Reliance, recommendation: Recommendation | None, obstacle: str) -> str:
    """Tell the user what to do. `obstacle` is the reason why `recommendation` is None."""
    keep_advice = "Keep the model: the tested shortcut needs no mitigation."
    if recommendation is None:
        return keep_advice if reliance.verdict == "not_detected" else f"No mitigation is recommended. {obstacle}"
    score = recommendation.validation_scores[recommendation.mitigation]
    title = MITIGATIONS[recommendation.mitigation].title
    comparison = (
        f"its {recommendation.criterion} is {score:.1f}%, against {recommendation.audited_validation_score:.1f}% for "
        f"the audited model. Its head is saved as {recommendation.head}."
    )
    if score <= recommendation.audited_validation_score:
        return f"Keep the model: no mitigation improves on it. The best is {title}: {comparison}"
    if reliance.verdict == "not_detected":
        return f"{keep_advice} For a better worst group, try {title}: {comparison}"
    return f"{'Use' if reliance.verdict == 'detected' else 'Consider'} {title}: {comparison}"


def serialize_head(
    predict: Predictor, head_input: HeadInput, scaler: StandardScaler, class_names: Sequence[str]
) -> bytes:
    """Serialize an affine predictor as an .npz with `weight`, `bias`, `normalize` and `class_names`.

    The parameters are recovered from the predictor's outputs on basis vectors.

    Args:
        predict: Maps standardized features to logits.
        head_input: The representation in which `predict` is affine.
        scaler: The standardization, which is folded into the saved parameters.
        class_names: One name per logit.
    """
    identity = np.eye(scaler.n_features_in_, dtype=np.float32)
    basis = np.concatenate([identity, -identity])
    if head_input == "normalized":
        basis = scaler.transform(basis)
    positive_logits, negative_logits = np.split(predict(basis).astype(float), 2)
    weight = (positive_logits - negative_logits).T / 2
    bias = (positive_logits + negative_logits).mean(0) / 2
    if head_input == "standardized":
        weight /= scaler.scale_
        bias -= weight @ scaler.mean_
    buffer = BytesIO()
    np.savez(buffer, weight=weight, bias=bias, normalize=head_input == "normalized", class_names=np.array(class_names))
    return buffer.getvalue()
