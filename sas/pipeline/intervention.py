"""The test of a user's classifier by intervention: foregrounds on the backgrounds of the shots."""

import random
from collections.abc import Mapping

import numpy as np

from sas.config import ModelVariant
from sas.data.attributes import Attributes
from sas.data.dataset import group_by_label, sample_few_shot
from sas.evaluation.classifier import Classifier, score_views
from sas.evaluation.estimates import estimate_swap_effect
from sas.evaluation.metrics import compute_swap_metrics
from sas.evaluation.split_evaluation import SwapEvaluation
from sas.methods.building import build_method
from sas.methods.method import Method
from sas.pipeline.context import RunContext
from sas.pseudo.backgrounds import BackgroundExtractor, BackgroundSource
from sas.pseudo.paired_swaps import PairedSwaps, composite_paired_swaps
from sas.pseudo.segmentation import find_scene_classes

MAX_CLASS_COUNT = 8
MAX_FOREGROUND_COUNT = 128
# A refit requires a significantly larger drop in accuracy: memorized backgrounds alone can cause one of this size.
MIN_RELIANCE = 0.1
SIGNIFICANCE_LEVEL = 0.05


def relies_on_backgrounds(context: RunContext, paired_swaps: PairedSwaps) -> bool:
    """Return whether conflicting backgrounds lower the classifier's accuracy, on average or for a single class."""
    head = build_method(context.config.method, {}, context.method_backbone, context.task.training.classes)
    correct_masks = _predict_swaps(context, head, paired_swaps) == paired_swaps.labels

    def has_drop(mask: np.ndarray, significance_level: float) -> bool:
        labels = paired_swaps.labels[mask]
        estimate = estimate_swap_effect(correct_masks[:, mask], labels, paired_swaps.background_indices[:, mask])
        return estimate.get_interval(1 - significance_level)[0] > MIN_RELIANCE

    class_masks = [paired_swaps.labels == label for label in np.unique(paired_swaps.labels)]
    return has_drop(np.ones_like(class_masks[0]), SIGNIFICANCE_LEVEL) or any(
        has_drop(mask, SIGNIFICANCE_LEVEL / len(class_masks))
        for mask in class_masks  # Bonferroni correction
    )


def find_skipped_scene_labels(context: RunContext, extractor: BackgroundExtractor) -> set[int]:
    """Return the labels whose shots in `extractor` are scenes or textures, or none if `shield.stand_down` is false."""
    if not context.config.shield.stand_down:
        return set()
    return find_scene_classes((shot.label, extractor.load_mask(shot)) for shot in extractor.shots)


def evaluate_background_swap(
    context: RunContext, attributes: Attributes, classifiers: Mapping[ModelVariant, Classifier]
) -> SwapEvaluation | None:
    """Test the baseline and the shielded model on held-out foregrounds of the classes with the highest SCR.

    Returns:
        None unless two classes have held-out images and, with `shield.stand_down`, a separable foreground.
    """
    config = context.config
    split = context.task.in_domain_split
    ranked_labels = sorted(group_by_label(split.samples), key=lambda label: -attributes[split.classes[label].id].scr)
    labels = set(ranked_labels[:MAX_CLASS_COUNT])
    class_shots = [shot for shot in context.task.training.shots if shot.label in labels]
    shot_extractor = BackgroundExtractor(class_shots, context.backbone, config.pseudo, context.distributed)
    scene_labels = find_skipped_scene_labels(context, shot_extractor)
    labels -= scene_labels
    if len(labels) < 2:
        return None
    shots = shot_extractor.get_shots_excluding(scene_labels)
    candidates = [sample for sample in split.samples if sample.label in labels]
    foregrounds = sample_few_shot(candidates, MAX_FOREGROUND_COUNT // len(labels), random.Random(config.seed))
    samples = [*shots, *foregrounds]
    unlimited_config = config.pseudo.model_copy(update={"crop_shots": len(samples)})
    extractor = BackgroundExtractor(samples, context.backbone, unlimited_config, context.distributed)
    source = BackgroundSource(extractor, shots, context.task.dataset.root)
    paired_swaps = composite_paired_swaps(source, foregrounds, config.seed)
    predictions = {
        variant: _predict_swaps(context, classifiers[variant].method, paired_swaps)
        for variant in (ModelVariant.BASELINE, ModelVariant.SHIELDED)
    }
    return SwapEvaluation(
        labels=paired_swaps.labels,
        views=[[swap.view for swap in arm_swaps] for arm_swaps in paired_swaps.swaps],
        predictions=predictions,
        metrics={
            variant: compute_swap_metrics(predicted_labels, paired_swaps.labels, paired_swaps.background_indices)
            for variant, predicted_labels in predictions.items()
        },
    )


def _predict_swaps(context: RunContext, head: Method, paired_swaps: PairedSwaps) -> np.ndarray:
    """Return the predicted labels, shape (2, foreground_count). The classifier's features are cached."""
    scorer = head, context.task.training.classes
    views = [swap.view for arm_swaps in paired_swaps.swaps for swap in arm_swaps]
    scores = score_views([scorer], views, description="Classifying swaps", distributed=context.distributed)
    return scores.logits[scorer].argmax(dim=1).view(2, -1).numpy()
