"""A scikit-learn interface to the mitigations."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from sas.audit.arrays import validate_arrays, validate_embeddings
from sas.audit.dataset import sample_stratified_mask
from sas.audit.mitigations.base import MitigationContext
from sas.audit.mitigations.registry import get_mitigation
from sas.audit.prompts import PromptEmbeddings

VALIDATION_FRACTION = 1 / 4


class MitigatedClassifier(ClassifierMixin, BaseEstimator):
    """A classifier on embeddings, trained with the mitigation named `method`.

    `fit` sets `classes_`, the selected `settings_`, the supervision `level_`, `labels_used_` and `note_`.
    """

    def __init__(
        self,
        method: str = "group_dro",
        prompts: PromptEmbeddings | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.method = method
        self.prompts = prompts
        self.steps = steps
        self.seed = seed

    def fit(
        self,
        embeddings: ArrayLike,
        labels: ArrayLike,
        attributes: ArrayLike | None = None,
        validation: tuple[ArrayLike, ArrayLike, ArrayLike | None] | None = None,
    ) -> MitigatedClassifier:
        """Train the mitigation and select its hyperparameters.

        Args:
            embeddings: Shape (sample_count, dimension).
            labels: Integers or strings, shape (sample_count,).
            attributes: Attribute values, shape (sample_count,). -1 and "" are unknown.
            validation: Validation embeddings, labels and attributes. Default: a quarter of each group is held out.
        """
        mitigation = get_mitigation(self.method)
        splits = [{"embeddings": embeddings, "labels": labels, "attributes": attributes}]
        if validation is not None:
            splits.append({f"validation {key}": array for key, array in zip(splits[0], validation, strict=True)})
        datasets, self.classes_, _ = validate_arrays(*splits)
        if validation is None:
            fraction = 0 if mitigation.level == "none" else VALIDATION_FRACTION
            holdout_mask = sample_stratified_mask(datasets[0].group_ids, fraction, np.random.default_rng(self.seed))
            datasets = [datasets[0][~holdout_mask], datasets[0][holdout_mask]]
        train, held_out = datasets
        context = MitigationContext.from_splits(
            train, held_out, self.classes_.tolist(), seed=self.seed, steps=self.steps, prompts=self.prompts
        )
        candidate = mitigation.fit(context)
        self.level_, self.labels_used_ = mitigation.describe_supervision(context)
        self.scaler_ = context.scaler
        self.predictor_ = candidate.predict
        self.settings_ = candidate.settings
        self.note_ = candidate.note
        return self

    def predict(self, embeddings: ArrayLike) -> np.ndarray:
        """Predict the class of each of `embeddings`, shape (sample_count, dimension)."""
        check_is_fitted(self, "predictor_")
        features = self.scaler_.transform(validate_embeddings(embeddings, "embeddings"))
        return self.classes_[self.predictor_(features).argmax(1)]
