"""Accuracies in percent, with their counts and intervals."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample, get_views
from sas.data.groups import Pair
from sas.evaluation.estimates import (
    ALIGNED,
    CONFLICTING,
    compute_balancing_weights,
    compute_worst_group_gain_interval,
    estimate_paired_gain,
    estimate_swap_effect,
)


def compute_accuracy(correct: ArrayLike) -> dict[str, Any]:
    """Return the accuracy, sample count and 95% Wilson interval. The accuracy of an empty set is None."""
    correct = np.asarray(correct, dtype=bool)
    if not correct.size:
        return {"accuracy": None, "count": 0, "interval": None}
    return {
        "accuracy": 100 * float(correct.mean()),
        "count": correct.size,
        "interval": list(_compute_wilson_interval(int(correct.sum()), correct.size)),
    }


@lru_cache(maxsize=4096)  # the classes and groups of a dataset have few distinct counts
def _compute_wilson_interval(correct_count: int, sample_count: int) -> tuple[float, float]:
    interval = scipy.stats.binomtest(correct_count, sample_count).proportion_ci(method="wilson")
    return 100 * float(interval.low), 100 * float(interval.high)


def compute_group_metrics(
    correct: ArrayLike,
    groups: Sequence[tuple[Hashable, Hashable]],
    train_groups: Sequence[tuple[Hashable, Hashable]] = (),
    dataset_groups: Collection[tuple[Hashable, Hashable]] = (),
) -> dict[str, Any]:
    """Compute worst-group, group-mean and train-weighted accuracy over (class, group) pairs. None is no group.

    `train_weighted` weights each pair by its fraction of the training set, and is None unless all of them are measured.
    `unmeasured_groups` lists the pairs of `train_groups` and `dataset_groups` that `groups` lacks, and `unknown_group`
    is the accuracy on the samples that belong to no pair.
    """
    correct_by_pair: dict[tuple[Hashable, Hashable], list[bool]] = {}
    for pair, is_correct in zip(groups, np.asarray(correct), strict=True):
        if pair[1] is not None:
            correct_by_pair.setdefault(pair, []).append(is_correct)
    if not correct_by_pair:
        return {}
    metrics_by_pair = {pair: compute_accuracy(correct_by_pair[pair]) for pair in sorted(correct_by_pair)}
    accuracies = {pair: value["accuracy"] for pair, value in metrics_by_pair.items()}
    train_counts = Counter(pair for pair in train_groups if pair[1] is not None)
    train_weighted = None
    if train_counts and train_counts.keys() <= accuracies.keys():
        train_weighted = sum(count * accuracies[pair] for pair, count in train_counts.items()) / train_counts.total()
    return {
        "worst_group": min(accuracies.values()),
        "group_mean": float(np.mean(list(accuracies.values()))),
        "train_weighted": train_weighted,
        "class_mean_by_group": {
            str(name): float(np.mean([value for (_, group), value in accuracies.items() if group == name]))
            for name in dict.fromkeys(group for _, group in accuracies)
        },
        "groups": [{"class": label, "group": group, **value} for (label, group), value in metrics_by_pair.items()],
        "unmeasured_groups": [
            {"class": label, "group": group}
            for label, group in sorted({*train_counts, *dataset_groups} - metrics_by_pair.keys())
        ],
        "unknown_group": compute_accuracy(np.asarray(correct)[[group is None for _, group in groups]]),
    }


def compute_metrics(
    predictions: np.ndarray,
    test: Sequence[Sample],
    classes: LabelSpace,
    counter_mask: np.ndarray,
    train: Sequence[Sample],
    dataset_pairs: Collection[Pair] = (),
) -> dict[str, Any]:
    """Compute all metrics of one model on one test set, with the keys of `results.json`.

    Args:
        predictions: Predicted labels, shape (test_count,).
        test: The test samples.
        classes: Their label space.
        counter_mask: True for the samples of the counter group, shape (test_count,).
        train: The training samples, whose group frequencies define `train_weighted`.
        dataset_pairs: All (label, group) pairs of the dataset, to report those without test samples.
    """
    labels = np.array([sample.label for sample in test])
    correct = predictions == labels

    def get_pairs(samples: Sequence[Sample]) -> list[tuple[str, str | None]]:
        return [(classes[sample.label].id, sample.group) for sample in samples]

    return {
        **compute_accuracy(correct),
        **{f"counter_{key}": value for key, value in compute_accuracy(correct[counter_mask]).items()},
        **compute_group_metrics(
            correct, get_pairs(test), get_pairs(train), [(classes[label].id, group) for label, group in dataset_pairs]
        ),
        "per_class": {
            class_info.id: compute_accuracy(correct[labels == label]) for label, class_info in enumerate(classes)
        },
    }


def compute_gains(
    baseline_predictions: np.ndarray, shielded_predictions: np.ndarray, test: Sequence[Sample], counter_mask: np.ndarray
) -> dict[str, dict[str, Any]]:
    """Compute shielded minus baseline for each of `accuracy`, `counter_accuracy` and `worst_group` that is measured."""
    labels = np.array([sample.label for sample in test])
    baseline_correct = baseline_predictions == labels
    shielded_correct = shielded_predictions == labels
    gains = {}
    for name, mask in (("accuracy", np.ones_like(counter_mask)), ("counter_accuracy", counter_mask)):
        if mask.any():
            estimate = estimate_paired_gain(baseline_correct[mask], shielded_correct[mask])
            gains[name] = _dump_difference(estimate.value, int(mask.sum()), estimate.get_interval())
    indices_by_pair = defaultdict(list)
    for index, sample in enumerate(test):
        if sample.group is not None:
            indices_by_pair[sample.label, sample.group].append(index)
    if indices_by_pair:
        baseline_masks = [baseline_correct[indices] for indices in indices_by_pair.values()]
        shielded_masks = [shielded_correct[indices] for indices in indices_by_pair.values()]
        worst_mask = min(baseline_masks, key=lambda mask: mask.mean())
        gains["worst_group"] = _dump_difference(
            float(min(mask.mean() for mask in shielded_masks) - worst_mask.mean()),
            len(worst_mask),
            compute_worst_group_gain_interval(baseline_masks, shielded_masks),
        )
    return gains


def compute_swap_metrics(predictions: np.ndarray, labels: np.ndarray, background_indices: np.ndarray) -> dict[str, Any]:
    """Compute one model's entry of `background_swap`. The arrays are shaped as for `estimate_swap_effect`."""
    correct_masks = predictions == labels
    accuracies = 100 * correct_masks @ compute_balancing_weights(labels)
    estimate = estimate_swap_effect(correct_masks, labels, background_indices)
    return {
        "aligned_accuracy": float(accuracies[ALIGNED]),
        "conflicting_accuracy": float(accuracies[CONFLICTING]),
        "reliance": _dump_difference(estimate.value, len(labels), estimate.get_interval()),
    }


def _dump_difference(value: float, count: int, interval: tuple[float, float]) -> dict[str, Any]:
    """Convert a difference of accuracies from fractions to percentage points, with the keys of `results.json`."""
    return {"value": 100 * value, "count": count, "interval": [100 * limit for limit in interval]}


def compute_counter_group_mask(
    test: Sequence[Sample],
    shots: Sequence[Sample],
    classes: LabelSpace,
    attributes: Attributes,
    backbone: Backbone,
    threshold: float,
) -> np.ndarray:
    """Return a mask (test_count,) of the images that lack their class's spurious attributes.

    An image's score is its mean cosine similarity to those attributes under the frozen backbone, so all models get the
    same mask. Similarity scales differ between backbones, so the cutoff interpolates by `threshold` from the mean score
    of the other classes' shots to that of the class's shots. A class without spurious attributes adds no image.
    """
    test_labels, shot_labels = (torch.tensor([sample.label for sample in samples]) for samples in (test, shots))
    counter_mask = torch.zeros(len(test), dtype=torch.bool)
    texts_by_label = {label: attributes[class_info.id].spurious_texts for label, class_info in enumerate(classes)}
    if not any(texts_by_label.values()):
        return counter_mask.numpy()
    texts = list(dict.fromkeys(text for class_texts in texts_by_label.values() for text in class_texts))
    directions = dict(zip(texts, backbone.embed_attributes(texts).cpu(), strict=True))
    test_features, shot_features = (
        normalize(backbone.embed_images(get_views(samples))).cpu() for samples in (test, shots)
    )
    for label, class_texts in texts_by_label.items():
        if class_texts:
            direction = torch.stack([directions[text] for text in class_texts]).mean(dim=0)
            scores = shot_features @ direction
            cutoff = scores[shot_labels != label].mean().lerp(scores[shot_labels == label].mean(), threshold)
            counter_mask[test_labels == label] = test_features[test_labels == label] @ direction < cutoff
    return counter_mask.numpy()
