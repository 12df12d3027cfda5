"""The predictions and metrics of a run's three models on one split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sas.config import ModelVariant
from sas.data.classes import LabelSpace
from sas.data.images import View
from sas.evaluation.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class SwapEvaluation:
    """Held-out foregrounds on two backgrounds each. Axes of length 2 are indexed by ALIGNED and CONFLICTING."""

    labels: np.ndarray  # (foreground_count,)
    views: list[list[View]]  # (2, foreground_count)
    predictions: dict[ModelVariant, np.ndarray]  # labels, (2, foreground_count)
    metrics: dict[ModelVariant, dict[str, Any]]  # as `compute_swap_metrics` returns them


@dataclass(frozen=True, kw_only=True)
class SplitEvaluation:
    classifiers: dict[ModelVariant, Classifier]
    label_spaces: dict[ModelVariant, LabelSpace]  # they differ in their attribute pools only
    counter_group_mask: np.ndarray  # (sample_count,)
    predictions: dict[ModelVariant, np.ndarray]  # labels, (sample_count,)
    metrics: dict[ModelVariant, dict[str, Any]]  # as `compute_metrics` returns them
    gains: dict[str, dict[str, Any]]  # as `compute_gains` returns them
    background_swap: SwapEvaluation | None = None
