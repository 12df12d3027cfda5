"""Examples of the audited model's errors, with heatmaps of the evidence for the wrong class."""

from dataclasses import dataclass

import numpy as np

from sas.audit.dataset import TEST, group_indices
from sas.audit.detectors.base import DetectorContext
from sas.audit.detectors.spray import compute_occlusion_heatmaps
from sas.audit.results import FailureRecord
from sas.audit.swaps import SwapSet
from sas.evaluation.estimates import ALIGNED, CONFLICTING

WORST_GROUP_COUNT = 2


@dataclass(frozen=True)
class FailureExample:
    record: FailureRecord
    image: np.ndarray | None = None  # uint8, (size, size, 3)
    aligned_image: np.ndarray | None = None  # for a background swap, the composite that the model classifies correctly


def collect_test_failures(context: DetectorContext, predictions: np.ndarray) -> list[FailureExample]:
    """Sample errors of the least accurate test groups. `predictions` has one class index per sample of the inputs."""
    inputs = context.inputs
    test = context.test
    groups = [indices for indices in group_indices(test.group_ids) if not context.correct_mask[indices].all()]
    groups.sort(key=lambda indices: context.correct_mask[indices].mean())
    rng = context.training.create_rng()
    errors = []
    for group in groups[:WORST_GROUP_COUNT]:
        error_mask = ~context.correct_mask[group]
        errors.append(rng.permutation(group.compress(error_mask)))
    indices = context.split_indices[TEST][_interleave(errors, context.config.pixels.failures)]
    if not len(indices):
        return []
    images = inputs.images.load(indices) if inputs.images else None
    value_names = [*inputs.value_names, None]  # UNKNOWN is -1, so it indexes None
    group_names = [value_names[value] for value in inputs.dataset.attributes[indices]]
    records = _build_records(context, indices, predictions[indices], group_names, images)
    return [FailureExample(record, None if images is None else images[index]) for index, record in enumerate(records)]


def collect_swap_failures(context: DetectorContext, swaps: SwapSet, predictions: np.ndarray) -> list[FailureExample]:
    """Sample foregrounds that are misclassified on the conflicting background only. `predictions` follow the images."""
    predictions = predictions.reshape(2, -1)
    flipped_mask = (predictions[ALIGNED] == swaps.labels) & (predictions[CONFLICTING] != swaps.labels)
    flips = [indices[flipped_mask[indices]] for indices in group_indices(swaps.labels)]
    indices = _interleave(flips, context.config.pixels.failures)
    if not len(indices):
        return []
    aligned_images, images = swaps.images.reshape(2, -1, *swaps.images.shape[1:])[:, indices]
    group_names: list[str | None] = ["another class's background"] * len(indices)
    records = _build_records(
        context, swaps.sample_indices[indices], predictions[CONFLICTING, indices], group_names, images
    )
    return [FailureExample(*fields) for fields in zip(records, images, aligned_images, strict=True)]


def _interleave(index_arrays: list[np.ndarray], max_count: int) -> np.ndarray:
    """Take one index from each array in turn, up to `max_count` in total."""
    indices = [array[rank] for rank in range(max_count) for array in index_arrays if rank < len(array)]
    return np.array(indices[:max_count], dtype=int)


def _build_records(
    context: DetectorContext,
    sample_indices: np.ndarray,
    predictions: np.ndarray,
    group_names: list[str | None],
    images: np.ndarray | None,
) -> list[FailureRecord]:
    inputs = context.inputs
    config = context.config.pixels
    heatmaps = [None] * len(sample_indices)
    if images is not None and config.classes:
        grids = compute_occlusion_heatmaps(
            context.classify_images, images, predictions, context.fill_color, config.grid
        )
        heatmaps = grids.round(4).tolist()
    return [
        FailureRecord(
            sample=inputs.sample_names[index],
            label=inputs.class_names[inputs.dataset.labels[index]],
            group=group_name,
            predicted=inputs.class_names[prediction],
            heatmap=heatmap,
        )
        for index, prediction, group_name, heatmap in zip(
            sample_indices, predictions, group_names, heatmaps, strict=True
        )
    ]
