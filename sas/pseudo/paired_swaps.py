"""Each foreground on a background of its own class and on one of another class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sas.data.dataset import Sample
from sas.pseudo.backgrounds import BackgroundSource
from sas.pseudo.types import Swap


@dataclass(frozen=True, kw_only=True)
class PairedSwaps:
    """Axes of length 2 have the aligned backgrounds first, and the conflicting ones second."""

    labels: np.ndarray  # (foreground_count,)
    swaps: list[list[Swap]]  # (2, foreground_count)
    background_indices: np.ndarray  # (2, foreground_count)


def sample_background_indices(
    labels: np.ndarray, select_candidates: Callable[[int], tuple[np.ndarray, np.ndarray]], seed: int
) -> np.ndarray:
    """Sample an aligned and a conflicting background for each foreground, using a class's candidates equally often.

    Args:
        labels: The class of each foreground, shape (foreground_count,).
        select_candidates: Maps a label to the indices of its aligned and of its conflicting backgrounds.
        seed: The seed of the assignment.

    Returns:
        Background indices, shape (2, foreground_count).
    """
    rng = np.random.default_rng(seed)
    background_indices = np.empty((2, len(labels)), dtype=int)
    for label in dict.fromkeys(labels.tolist()):
        class_mask = labels == label
        for arm, candidates in enumerate(select_candidates(label)):
            background_indices[arm, class_mask] = np.resize(rng.permutation(candidates), class_mask.sum())
    return background_indices


def composite_paired_swaps(source: BackgroundSource, foregrounds: Sequence[Sample], seed: int) -> PairedSwaps:
    """Composite each of `foregrounds` onto two backgrounds of `source`, whose shots include its class and another."""
    backgrounds = source.extract_images()
    labels = np.array([sample.label for sample in foregrounds])
    shot_labels = np.array([shot.label for shot in source.shots])
    background_indices = sample_background_indices(
        labels, lambda label: (np.flatnonzero(shot_labels == label), np.flatnonzero(shot_labels != label)), seed
    )
    swaps = [
        source.extractor.composite_swaps(
            [(sample, backgrounds[index]) for sample, index in zip(foregrounds, arm_indices, strict=True)]
        )
        for arm_indices in background_indices
    ]
    return PairedSwaps(labels=labels, swaps=swaps, background_indices=background_indices)
