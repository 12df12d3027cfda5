"""The verdict without group labels: does accuracy fall when a foreground gets another class's background?"""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from sas.audit.dataset import TEST, TRAIN, NotApplicableError
from sas.audit.detectors.base import DetectorContext
from sas.audit.reliance import Reliance, format_estimate, get_verdict
from sas.audit.results import ClassSwapResult, CueResult
from sas.audit.swaps import BackgroundSwapper, SwapSet
from sas.errors import format_truncated_list
from sas.evaluation.estimates import ALIGNED, CONFLICTING, estimate_swap_effect

MIN_CUE_AUROC = 0.75


@dataclass(frozen=True, kw_only=True)
class Intervention:
    """The background swap on the test split, and its results."""

    swapper: BackgroundSwapper
    swaps: SwapSet
    predictions: np.ndarray  # of the audited model on `swaps.images`
    reliance: Reliance
    class_results: list[ClassSwapResult]


def run_intervention(context: DetectorContext) -> Intervention:
    """Test the audited model for reliance on backgrounds. May raise `NotApplicableError`."""
    config = context.config
    if not config.pixels.classes or not config.pixels.swaps:
        raise NotApplicableError("The background swap, which needs no groups, is disabled in the pixels settings.")
    swapper = BackgroundSwapper(
        context.inputs, context.require_images(), context.split_indices[TRAIN], context.test.labels, config.seed
    )
    swaps = swapper.build_swaps(context.split_indices[TEST], config.pixels.swaps)
    predictions = predict_swaps(context, swaps)
    reliance, class_results = _evaluate_swaps(swapper, swaps, predictions == swaps.dataset.labels, config.threshold)
    return Intervention(
        swapper=swapper, swaps=swaps, predictions=predictions, reliance=reliance, class_results=class_results
    )


def predict_swaps(context: DetectorContext, swaps: SwapSet) -> np.ndarray:
    """Return the audited model's class index for each of `swaps.images`."""
    if classify := context.require_images().classify:
        return classify(swaps.images).argmax(1)
    return context.training.erm_head(context.training.scaler.transform(swaps.dataset.features)).argmax(1)


def _evaluate_swaps(
    swapper: BackgroundSwapper, swaps: SwapSet, correct_mask: np.ndarray, threshold: float
) -> tuple[Reliance, list[ClassSwapResult]]:
    """Return the verdict and each class's results, given the audited model's correctness on `swaps.images`."""
    correct_masks = correct_mask.reshape(2, -1)
    class_results = [_evaluate_class(swapper, swaps, correct_masks, label) for label in swapper.labels]
    estimate = estimate_swap_effect(correct_masks, swaps.labels, swaps.background_indices)
    verdict = get_verdict(estimate, threshold)
    summary = (
        f"For {len(swaps.labels)} held-out foregrounds of {len(class_results)} classes, accuracy on backgrounds of the "
        f"same class exceeds that on backgrounds of other classes by {format_estimate(estimate)}"
    )
    limit = f"{100 * threshold:g} points"
    affected_names = [f"'{result.name}'" for result in class_results if result.interval[0] > threshold]
    if verdict == "detected":
        cues = [f"'{cue.text}' for '{result.name}'" for result in class_results for cue in result.cues if cue.verified]
        cue_summary = f" Cues in those backgrounds: {format_truncated_list(cues, 4)}." if cues else ""
        reason = f"The model relies on backgrounds. {summary}.{cue_summary}"
    elif affected_names:
        verdict = "unknown"
        reason = f"{summary}, but by more than {limit} for {format_truncated_list(affected_names)}."
    elif verdict == "not_detected":
        reason = f"{summary}, which is below {limit}. Cues on the foreground itself were not tested."
    else:
        reason = f"{summary}, which neither shows nor rules out {limit}. Raise pixels.swaps, or add held-out images."
    reliance = Reliance(
        verdict=verdict,
        reason=reason,
        evidence="background_swap",
        sample_count=len(swaps.labels),
        reliance=estimate.value,
        interval=estimate.get_interval(),
    )
    return reliance, class_results


def _evaluate_class(
    swapper: BackgroundSwapper, swaps: SwapSet, correct_masks: np.ndarray, label: int
) -> ClassSwapResult:
    class_mask = swaps.labels == label
    correct_masks = correct_masks[:, class_mask]
    estimate = estimate_swap_effect(correct_masks, swaps.labels[class_mask], swaps.background_indices[:, class_mask])
    low, high = estimate.get_interval()
    cues = []
    for text, scores in swapper.get_cue_scores(label).items():
        auroc = float(roc_auc_score(swapper.background_labels == label, scores))
        cues.append(CueResult(text=text, auroc=auroc, verified=auroc >= MIN_CUE_AUROC and low > 0))
    return ClassSwapResult(
        name=swapper.inputs.class_names[label],
        count=int(class_mask.sum()),
        aligned_accuracy=100 * float(correct_masks[ALIGNED].mean()),
        conflicting_accuracy=100 * float(correct_masks[CONFLICTING].mean()),
        interval=(low, high),
        cues=sorted(cues, key=lambda cue: -cue.auroc),
    )
