"""Spread Spurious Attribute as a detector: pseudo-labeling, a reliance test, then mitigation by Group DRO."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from sas.audit.arrays import encode_predictions, validate_arrays, validate_column, validate_embeddings
from sas.audit.config import FractionBelowOne, PseudoLabelConfig
from sas.audit.dataset import EmbeddingDataset, compute_group_means, count_groups, sample_stratified_mask
from sas.audit.linear_probe import HeadTrainConfig, apply_scaler, fit_group_dro_head
from sas.audit.mitigations.base import MitigationContext
from sas.audit.pseudo_labels import predict_pseudo_attributes
from sas.audit.reliance import count_outcomes, estimate_reliance
from sas.errors import SasError
from sas.settings import Settings

TEST_FRACTION = 1 / 3
DETECTED_BY_VERDICT = {"detected": True, "not_detected": False, "unknown": None}
RISK_LEVEL_BY_VERDICT = {"detected": "moderate", "not_detected": "low", "unknown": "unknown"}


class GroupDROConfig(Settings):
    n_epochs: PositiveInt = 10
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 5e-5
    momentum: FractionBelowOne = 0.9
    robust_step_size: NonNegativeFloat = 0.01
    generalization_adjustment: NonNegativeFloat = 0.0


class SSAConfig(PseudoLabelConfig):
    groupdro: GroupDROConfig = GroupDROConfig()
    ssa_gap_threshold: float = Field(0.10, gt=0, lt=1)  # the minimum reliance that counts as a shortcut


class SSADetector(BaseEstimator):
    """Test a classifier for reliance on an attribute that is labeled on some samples only.

    `fit` sets `shortcut_detected_` (None if unknown), `reliance_`, `pseudo_attributes_` and `classes_`.
    `predict` applies the Group DRO head.
    """

    def __init__(self, config: SSAConfig | None = None) -> None:
        self.config = config

    def fit(
        self,
        du_embeddings: ArrayLike,
        du_labels: ArrayLike,
        dl_embeddings: ArrayLike,
        dl_labels: ArrayLike,
        dl_spurious: ArrayLike,
        dl_predictions: ArrayLike | None = None,
    ) -> SSADetector:
        """Pseudo-label the training samples, test for reliance, and train a Group DRO head.

        Args:
            du_embeddings: Training embeddings, shape (unlabeled_count, dimension).
            du_labels: Their classes, as integers or strings.
            dl_embeddings: Embeddings of other samples, shape (labeled_count, dimension).
            dl_labels: Their classes.
            dl_spurious: Their attribute values.
            dl_predictions: Their classes as predicted by the audited model. Default: the predictions of an ERM linear
                head on the training samples.
        """
        config = self.config or SSAConfig()
        (train, labeled), self.classes_, values = validate_arrays(
            {"du_embeddings": du_embeddings, "du_labels": du_labels, "": None},
            {"dl_embeddings": dl_embeddings, "dl_labels": dl_labels, "dl_spurious": dl_spurious},
        )
        class_names = [str(name) for name in self.classes_]
        value_names = [str(value) for value in values]
        test_mask = sample_stratified_mask(labeled.group_ids, TEST_FRACTION, np.random.default_rng([config.seed, 1]))
        context = MitigationContext.from_splits(
            train, labeled[~test_mask], class_names, seed=config.seed, ssa_config=config
        )
        if not labeled.has_attribute.all():
            raise SasError("'dl_spurious' is unknown for some samples. Move those samples to 'du_embeddings'.")
        if not test_mask.any():
            raise SasError("No group has 2 samples in 'dl_embeddings', so none can be held out. Label more samples.")
        self.scaler_ = context.scaler
        labeled = apply_scaler(self.scaler_, labeled)
        test = labeled[test_mask]
        if dl_predictions is None:
            correct_mask = labeled.get_correct_mask(context.erm_head)
        else:
            predictions = validate_column(dl_predictions, "dl_predictions", len(labeled))
            correct_mask = encode_predictions(self.classes_, predictions, "dl_predictions") == labeled.labels

        shape = len(class_names), len(value_names)
        train = replace(
            context.train, attributes=predict_pseudo_attributes(context.train, context.validation, shape, config)
        )
        self.pseudo_attributes_ = values[train.attributes]
        # The audited model was trained on no labeled sample, so the verdict uses all of them.
        outcomes = count_outcomes(labeled, correct_mask, shape)
        self.reliance_ = estimate_reliance(
            count_groups(train, shape), outcomes, class_names, value_names, config.ssa_gap_threshold, config.seed
        )
        self.shortcut_detected_ = DETECTED_BY_VERDICT[self.reliance_.verdict]
        self._fit_group_dro(train, context, config.groupdro)

        mitigated_mask = test.get_correct_mask(self.head_)
        accuracy = float(mitigated_mask.mean())
        worst_group_accuracy = float(compute_group_means(test.group_ids, mitigated_mask).min())
        self.metrics_ = {
            "n_labeled": len(labeled),
            "n_unlabeled": len(train),
            "n_reporting": len(test),
            "n_unmeasured_groups": int((count_groups(test, shape) == 0).sum()),  # omitted by the worst-group metrics
            "avg_acc_before": float(correct_mask[test_mask].mean()),
            "worst_group_acc_before": float(compute_group_means(test.group_ids, correct_mask[test_mask]).min()),
            "avg_acc": accuracy,
            "worst_group_acc": worst_group_accuracy,
            # Group DRO minimizes this gap, so it measures the mitigation and does not enter the verdict.
            "gap": accuracy - worst_group_accuracy,
            "residual_gap": accuracy - worst_group_accuracy,
        }
        return self

    def _fit_group_dro(self, train: EmbeddingDataset, context: MitigationContext, config: GroupDROConfig) -> None:
        steps_per_epoch = math.ceil(len(train) / config.batch_size)
        train_config = HeadTrainConfig(
            class_count=len(self.classes_),
            steps=config.n_epochs * steps_per_epoch,
            batch_size=config.batch_size,
            learning_rate=config.lr,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            validation_interval=steps_per_epoch,
            seed=context.train_config.seed,
        )
        self.head_, self.group_weights_ = fit_group_dro_head(
            train, train_config, context.scorer, config.robust_step_size, config.generalization_adjustment
        )

    def predict(self, embeddings: ArrayLike) -> np.ndarray:
        """Predict the class of each of `embeddings`, shape (sample_count, dimension), with the Group DRO head."""
        check_is_fitted(self, "metrics_")
        features = self.scaler_.transform(validate_embeddings(embeddings, "embeddings"))
        return self.classes_[self.head_(features).argmax(1)]

    def get_report(self) -> dict[str, Any]:
        """Return the results as JSON values. `metrics` are fractions, on a held-out third of the labeled samples."""
        check_is_fitted(self, "metrics_")
        return {
            "method": "ssa",
            "shortcut_detected": self.shortcut_detected_,
            "risk_level": RISK_LEVEL_BY_VERDICT[self.reliance_.verdict],
            **asdict(self.reliance_),
            "metrics": dict(self.metrics_),
            "group_weights": self.group_weights_.tolist(),
            "config": (self.config or SSAConfig()).model_dump(),
        }
