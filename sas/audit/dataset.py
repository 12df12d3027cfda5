"""Embeddings with class and attribute labels, and operations on their groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sas.data.dataset import Split
from sas.errors import SasError

UNKNOWN = -1  # the attribute index of a sample without a group label
# Arrays store splits as integer codes.
TRAIN = Split.TRAIN.code
VALIDATION = Split.VALIDATION.code
TEST = Split.TEST.code

# Maps a batch of features or images to logits, shape (sample_count, class_count).
Predictor = Callable[[np.ndarray], np.ndarray]


class NotApplicableError(SasError):
    """A detector or mitigation cannot run on these inputs. The audit records the reason and continues."""


@dataclass(frozen=True)
class EmbeddingDataset:
    """Labeled embeddings. A group is a (class, attribute value) pair."""

    features: np.ndarray  # (sample_count, dimension), float32
    labels: np.ndarray  # (sample_count,), class indices
    attributes: np.ndarray  # (sample_count,), attribute value indices or UNKNOWN

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: np.ndarray) -> EmbeddingDataset:
        return EmbeddingDataset(self.features[selection], self.labels[selection], self.attributes[selection])

    @property
    def has_attribute(self) -> np.ndarray:
        """The mask of the samples whose attribute is labeled."""
        return self.attributes != UNKNOWN

    @property
    def group_ids(self) -> np.ndarray:
        return encode_pairs(self.labels, self.attributes)

    @property
    def has_conflicting_samples(self) -> bool:
        """Whether some class has two labeled attribute values. Otherwise the attribute is a function of the class."""
        pairs = np.unique(np.c_[self.labels, self.attributes][self.has_attribute], axis=0)
        return len(pairs) > len(np.unique(pairs[:, 0]))

    def drop_attributes(self) -> EmbeddingDataset:
        return replace(self, attributes=np.full(len(self), UNKNOWN))

    def get_correct_mask(self, predict: Predictor) -> np.ndarray:
        return predict(self.features).argmax(1) == self.labels


def concatenate_datasets(*datasets: EmbeddingDataset) -> EmbeddingDataset:
    return EmbeddingDataset(
        np.concatenate([dataset.features for dataset in datasets]),
        np.concatenate([dataset.labels for dataset in datasets]),
        np.concatenate([dataset.attributes for dataset in datasets]),
    )


def encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Map each distinct `(first, second)` pair to a consecutive id from 0. `second` may contain UNKNOWN."""
    return np.unique(first * (second.max(initial=0) + 2) + second, return_inverse=True)[1]


def group_indices(ids: np.ndarray) -> list[np.ndarray]:
    """Return the sample indices of each distinct id, in ascending order of id."""
    order = np.argsort(ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1) if len(ids) else []


def count_groups(dataset: EmbeddingDataset, shape: tuple[int, int], weights: np.ndarray | None = None) -> np.ndarray:
    """Count the samples of each group, or sum their `weights`, into an array of `shape` (class_count, value_count)."""
    counts = np.zeros(shape)
    mask = dataset.has_attribute
    np.add.at(counts, (dataset.labels[mask], dataset.attributes[mask]), 1 if weights is None else weights[mask])
    return counts


def compute_group_means(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Average `values`, shape (sample_count, ...), over each distinct id, in ascending order of id."""
    return np.stack([values[indices].mean(0) for indices in group_indices(ids)])


def sample_stratified_mask(ids: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Select `fraction` of each id's samples at random, leaving at least one sample per id unselected."""
    mask = np.zeros(len(ids), dtype=bool)
    for indices in group_indices(ids):
        selected_count = min(round(fraction * len(indices)), len(indices) - 1)
        mask[rng.permutation(indices)[:selected_count]] = True
    return mask
