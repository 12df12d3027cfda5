"""The inputs and outputs of a detector, and shared statistics."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from sas.audit.config import AuditConfig
from sas.audit.dataset import TEST, TRAIN, EmbeddingDataset, NotApplicableError
from sas.audit.inputs import AuditInputs, ImageAccessor
from sas.audit.mitigations.base import MitigationContext
from sas.audit.reliance import Reliance
from sas.utils.progress import logger

MAX_CONCEPT_COUNT = 30
FILL_COLOR_IMAGE_COUNT = 64


@dataclass(frozen=True)
class DetectorResult:
    flagged: bool | None  # None if the detector only describes or ranks
    summary: str
    table: list[dict[str, Any]] = field(default_factory=list)  # JSON values; rates are fractions


@dataclass(frozen=True, kw_only=True)
class DetectorContext:
    """Everything that a detector may read."""

    inputs: AuditInputs
    config: AuditConfig
    split_indices: dict[int, np.ndarray]  # indices into `inputs`, by split code
    training: MitigationContext  # the training and validation splits, and the ERM head
    test: EmbeddingDataset  # standardized
    correct_mask: np.ndarray  # of the audited model on `test`
    reliance: Reliance | None = None

    @cached_property
    def concept_embeddings(self) -> dict[str, np.ndarray]:
        """Attribute text embeddings by text, with the spurious ones first."""
        prompts = self.inputs.prompts
        if prompts is None:
            return {}
        indices = np.argsort(~prompts.spurious_mask.any(0), kind="stable")[:MAX_CONCEPT_COUNT]
        return {prompts.concept_names[index]: prompts.concepts[index] for index in indices}

    @cached_property
    def fill_color(self) -> np.ndarray:
        """The mean RGB color of a sample of the training images."""
        indices = self.training.create_rng().permutation(self.split_indices[TRAIN])[:FILL_COLOR_IMAGE_COUNT]
        return self.require_images().load(indices).mean((0, 1, 2))

    def require_images(self) -> ImageAccessor:
        if self.inputs.images is None:
            raise NotApplicableError("It requires images and an image encoder. Audit a dataset or a run.")
        return self.inputs.images

    def classify_images(self, images: np.ndarray) -> np.ndarray:
        """Compute the audited model's logits for uint8 `images`, shape (image_count, size, size, 3)."""
        accessor = self.require_images()
        if accessor.classify:
            return accessor.classify(images)
        return self.training.erm_head(self.training.scaler.transform(accessor.embed(images)))

    def sample_test_images(self, images_per_class: int, action: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices, images and labels of random test samples of the largest classes, and log `action`."""
        accessor = self.require_images()
        class_count = self.config.pixels.classes
        if not images_per_class or not class_count:
            raise NotApplicableError("It is disabled in the pixels settings.")
        labels_by_size = np.argsort(-np.bincount(self.training.train.labels), kind="stable")
        tested_labels = labels_by_size[np.isin(labels_by_size, self.test.labels)][:class_count]
        shuffled_indices = self.training.create_rng().permutation(self.split_indices[TEST])
        labels = self.inputs.dataset.labels
        shuffled_labels = labels[shuffled_indices]
        class_indices = [shuffled_indices.compress(shuffled_labels == label) for label in tested_labels]
        indices = np.concatenate([indices[:images_per_class] for indices in class_indices])
        logger.info(f"{action} {len(indices)} images of {len(tested_labels)} classes (pixels.classes=0 skips this).")
        return indices, accessor.load(indices), labels[indices]


def compute_confidence_lower_bound(values: np.ndarray, comparison_count: int = 1) -> float:
    """Compute the lower end of the mean's 95% t-interval, Bonferroni-corrected for `comparison_count` intervals."""
    critical_value = stats.t.isf(0.025 / comparison_count, len(values) - 1)
    return float(values.mean() - critical_value * values.std(ddof=1) / len(values) ** 0.5)


def compute_log_odds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute the margin: the log-odds of each sample's label. Unlike a probability, it does not saturate."""
    label_mask = np.arange(logits.shape[1]) == labels[:, None]
    return logits[label_mask].astype(float) - logsumexp(np.where(label_mask, -np.inf, logits.astype(float)), axis=1)


def compute_margin_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Compute the mean absolute margin. Dividing by it makes margin changes independent of the logit scale."""
    return float(np.abs(compute_log_odds(logits, labels)).mean()) or 1.0
