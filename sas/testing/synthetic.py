"""Gaussian embeddings with a known shortcut, for testing detectors and mitigations."""

from dataclasses import dataclass

import numpy as np
from scipy.fft import idct

from sas.audit.dataset import EmbeddingDataset

COMMON_OFFSET = 4


@dataclass(frozen=True, kw_only=True)
class GaussianCase:
    """A data distribution in which class `y` is aligned with the attribute value `y % value_count`.

    Separations are distances between means, in standard deviations of the noise.
    """

    class_probabilities: tuple[float, ...] = (0.5, 0.5)
    value_count: int = 2
    agreement: float | None = None  # the fraction of aligned training samples; None: the attribute is independent
    class_separation: float = 2.5
    hard_separation: float | None = None  # replaces `class_separation` for the attribute's last value
    attribute_separation: float = 6.0
    dimension: int = 32
    rotate: bool = False  # distribute the signal over all coordinates, as in real embeddings
    unit_length: bool = False  # add a common offset and normalize, as in CLIP embeddings

    def sample_dataset(self, sample_count: int, rng: np.random.Generator, is_training: bool) -> EmbeddingDataset:
        """Draw `sample_count` samples. Unless `is_training`, the attribute is independent of the class."""
        class_count = len(self.class_probabilities)
        labels = rng.choice(class_count, sample_count, p=self.class_probabilities)
        attributes = rng.integers(self.value_count, size=sample_count)
        if is_training and self.agreement is not None:
            offsets = rng.integers(1, self.value_count, sample_count) * (rng.random(sample_count) >= self.agreement)
            attributes = (labels + offsets) % self.value_count
        separations = np.full((sample_count, 1), self.class_separation)
        if self.hard_separation is not None:
            separations[attributes == self.value_count - 1] = self.hard_separation
        features = rng.standard_normal((sample_count, self.dimension), dtype=np.float32)
        features[:, :class_count] += separations * _build_simplex(class_count)[labels]
        attribute_shifts = self.attribute_separation * _build_simplex(self.value_count)[attributes]
        features[:, class_count : class_count + self.value_count] += attribute_shifts
        if self.rotate:
            features = idct(features, norm="ortho", overwrite_x=True)
        if self.unit_length:
            features += COMMON_OFFSET
            features /= np.linalg.norm(features, axis=1, keepdims=True)
        return EmbeddingDataset(features, labels, attributes)


def _build_simplex(vertex_count: int) -> np.ndarray:
    """Return the vertices of a regular simplex with unit edges, centered at the origin."""
    return (np.eye(vertex_count) - 1 / vertex_count) / 2**0.5
