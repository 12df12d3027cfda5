"""The inputs and outputs of a mitigation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import orth
from sklearn.preprocessing import StandardScaler, normalize

from sas.audit.arrays import check_class_coverage
from sas.audit.config import PseudoLabelConfig
from sas.audit.dataset import EmbeddingDataset, NotApplicableError, Predictor, compute_group_means, group_indices
from sas.audit.linear_probe import (
    Head,
    HeadTrainConfig,
    Scorer,
    fit_head,
    get_default_steps,
    make_worst_group_scorer,
    standardize_features,
)
from sas.audit.prompts import PromptEmbeddings
from sas.audit.pseudo_labels import predict_pseudo_attributes

WEIGHT_DECAYS = (1.0, 1e-1, 1e-2, 1e-4)


@dataclass(frozen=True)
class Candidate:
    """A predictor on standardized features, and the hyperparameters that produced it."""

    predict: Predictor
    settings: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    # Set by a mitigation that trains on `labeled_validation`: its cross-validated correctness on those samples.
    out_of_fold_correct_mask: np.ndarray | None = None


Candidates = Iterator[Candidate]


@dataclass(frozen=True, kw_only=True)
class MitigationContext:
    """Everything that a mitigation may learn from. It holds no test samples. `scaler` has standardized all features."""

    train: EmbeddingDataset
    validation: EmbeddingDataset
    scaler: StandardScaler
    train_config: HeadTrainConfig
    ssa_config: PseudoLabelConfig
    prompts: PromptEmbeddings | None = None
    swapped: EmbeddingDataset | None = None  # training foregrounds on other backgrounds

    @classmethod
    def from_splits(
        cls,
        train: EmbeddingDataset,
        validation: EmbeddingDataset,
        classes: Sequence[object],
        *,
        seed: int = 0,
        steps: int | None = None,
        ssa_config: PseudoLabelConfig | None = None,
        prompts: PromptEmbeddings | None = None,
    ) -> MitigationContext:
        """Validate and standardize the splits, and configure head training.

        Args:
            train: Unstandardized training samples, which must cover every class.
            validation: Unstandardized validation samples. May be empty.
            classes: One name per class index.
            seed: Seeds every head, and the default `ssa_config`.
            steps: Training steps per head. Default: `get_default_steps`.
            ssa_config: The settings of attribute pseudo-labeling.
            prompts: Text embeddings for the text-guided mitigations.
        """
        check_class_coverage(train, classes)
        scaler, (train, validation) = standardize_features(train, validation)
        steps = steps or get_default_steps(len(classes))
        return cls(
            train=train,
            validation=validation,
            scaler=scaler,
            train_config=HeadTrainConfig(class_count=len(classes), steps=steps, seed=seed),
            ssa_config=ssa_config or PseudoLabelConfig(seed=seed),
            prompts=prompts,
        )

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.train_config.seed)

    def get_normalized_embeddings(self, features: np.ndarray) -> np.ndarray:
        """Undo the standardization and scale to unit length, for comparison with text embeddings."""
        return normalize(self.scaler.inverse_transform(features))

    @cached_property
    def erm_head(self) -> Head:
        return fit_head(self.train, self.train_config)

    @cached_property
    def labeled_validation(self) -> EmbeddingDataset:
        """The validation samples that have an attribute label."""
        return self.validation[self.validation.has_attribute]

    @cached_property
    def scorer(self) -> Scorer:
        """Worst-group validation accuracy, or worst-class accuracy if no validation sample has an attribute."""
        validation = self.labeled_validation or self.validation
        if not validation:
            raise NotApplicableError(
                "It requires validation samples to select its hyperparameters, and there are none."
            )
        return make_worst_group_scorer(validation, validation.group_ids)

    def describe_scorer(self) -> str:
        """Name the metric of `scorer`, and its coverage if the validation split lacks some labeled groups."""
        if not self.validation.has_conflicting_samples:
            return "worst-class validation accuracy"
        splits = self.labeled_validation, self.train[self.train.has_attribute]
        pairs = [np.c_[split.labels, split.attributes] for split in splits]
        validation_count = len(np.unique(pairs[0], axis=0))
        total_count = len(np.unique(np.concatenate(pairs), axis=0))
        coverage = f" on {validation_count} of {total_count} groups" if validation_count < total_count else ""
        return f"worst-group validation accuracy{coverage}"

    @cached_property
    def grouped_train(self) -> EmbeddingDataset:
        """The training samples, with SSA pseudo-labels for unknown attributes."""
        return self.train if self.train.has_attribute.all() else self.fill_unknown_attributes(self.train)

    def require_conflicting_validation(self) -> EmbeddingDataset:
        """Return `labeled_validation`. Raise `NotApplicableError` if it cannot separate attribute and class."""
        if not self.labeled_validation:
            raise NotApplicableError("It requires groups, and no validation sample has one.")
        if not self.labeled_validation.has_conflicting_samples:
            raise NotApplicableError(
                "It requires conflicting validation samples, but within each class, all validation samples have the "
                "same attribute value. Add samples of the other groups to the validation split."
            )
        return self.labeled_validation

    def get_attribute_examples(self, train: EmbeddingDataset) -> EmbeddingDataset:
        """Return labeled samples that separate attribute and class: those of validation, or else those of `train`."""
        if train.has_conflicting_samples and not self.validation.has_conflicting_samples:
            return train[train.has_attribute]
        return self.require_conflicting_validation()

    def fill_unknown_attributes(self, train: EmbeddingDataset) -> EmbeddingDataset:
        """Pseudo-label the unknown attributes of `train` with a predictor trained on `get_attribute_examples`."""
        labeled = self.get_attribute_examples(train)
        shape = self.train_config.class_count, int(max(labeled.attributes.max(), train.attributes.max())) + 1
        unknown_mask = ~train.has_attribute
        attributes = train.attributes.copy()
        attributes[unknown_mask] = predict_pseudo_attributes(train[unknown_mask], labeled, shape, self.ssa_config)
        return replace(train, attributes=attributes)


def compute_attribute_directions(dataset: EmbeddingDataset) -> np.ndarray:
    """Compute an orthonormal basis of the attribute's within-class mean shifts, shape (dimension, rank)."""
    group_ids = dataset.group_ids
    group_means = compute_group_means(group_ids, dataset.features)
    representatives = dataset[np.unique(group_ids, return_index=True)[1]]
    shifts = group_means.copy()
    for class_group_ids in group_indices(representatives.labels):
        shifts[class_group_ids] -= group_means[class_group_ids].mean(0)
    if not shifts.any():
        raise NotApplicableError("The groups of each class have identical mean embeddings.")
    value_shifts = compute_group_means(representatives.attributes, shifts).astype(float)
    return orth((value_shifts[1:] - value_shifts[0]).T).astype(np.float32)


def iterate_weight_decays(context: MitigationContext) -> Iterator[tuple[HeadTrainConfig, dict[str, Any]]]:
    """Yield a training configuration and its `Candidate.settings` for each of `WEIGHT_DECAYS`."""
    for weight_decay in WEIGHT_DECAYS:
        yield replace(context.train_config, weight_decay=weight_decay), {"weight_decay": weight_decay}


def fit_weighted_heads(context: MitigationContext, dataset: EmbeddingDataset, sample_weights: np.ndarray) -> Candidates:
    """Yield one early-stopped linear head per weight decay, sampling `dataset` in proportion to `sample_weights`."""
    for config, settings in iterate_weight_decays(context):
        yield Candidate(fit_head(dataset, config, sample_weights, scorer=context.scorer), settings)
