"""Frequency removal (Wang et al., 2023) on radial bands: does a class depend on one band of the spectrum?"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.fft import fftfreq, irfft2, rfft2, rfftfreq

from sas.audit.dataset import NotApplicableError, Predictor, group_indices
from sas.audit.detectors.base import (
    DetectorContext,
    DetectorResult,
    compute_confidence_lower_bound,
    compute_log_odds,
    compute_margin_scale,
)

BAND_COUNT = 8
FIRST_TESTED_BAND = 2  # the lower bands contain the shapes of objects
MIN_EXCESS_COST = 0.25  # relative to the margin scale
MIN_IMAGES_PER_CLASS = 6


def detect_frequency_shortcut(context: DetectorContext) -> DetectorResult:
    _, images, labels = context.sample_test_images(context.config.pixels.photos, "Removing frequencies from")
    return analyze_frequency_bands(context.classify_images, images, labels, context.inputs.class_names)


def filter_bands(images: np.ndarray, bands: Sequence[int]) -> np.ndarray:
    """Keep the DC term and `bands`. Band b starts at b / 16 cycles per pixel, and the last band is unbounded."""
    size = images.shape[1]
    radii = np.hypot(fftfreq(size)[:, None], rfftfreq(size))
    keep_mask = np.isin(np.minimum((2 * BAND_COUNT * radii).astype(int), BAND_COUNT - 1), bands) | (radii == 0)
    spectrum = rfft2(images.astype(np.float32), axes=(1, 2)) * keep_mask[..., None]
    return irfft2(spectrum, (size, size), axes=(1, 2)).round().clip(0, 255).astype(np.uint8)


def analyze_frequency_bands(
    classify: Predictor, images: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> DetectorResult:
    """Select each class's dominant band on the first third of its images, and test that band on the others.

    Lower bands carry more information in any natural image, so a band's control is the band below it.

    Args:
        classify: Maps images to logits.
        images: uint8, shape (image_count, size, size, 3).
        labels: Class indices, shape (image_count,).
        class_names: One name per class index.
    """
    indices_by_class = [indices for indices in group_indices(labels) if len(indices) >= MIN_IMAGES_PER_CLASS]
    if len(indices_by_class) < 2:
        raise NotApplicableError(f"It requires two classes with {MIN_IMAGES_PER_CLASS} held-out images each.")
    all_test_indices = np.concatenate([indices[len(indices) // 3 :] for indices in indices_by_class])
    logits = classify(images)
    predictions = logits[all_test_indices].argmax(1)
    margin_scale = compute_margin_scale(logits, labels)
    band_width = images.shape[1] / 2 / BAND_COUNT

    def compute_excess_costs(indices: np.ndarray, bands: Sequence[int]) -> np.ndarray:
        """Compute the margin lost without each band, minus that of the previous band: (len(bands) - 1, images)."""
        ablated_margins = [
            compute_log_odds(
                classify(filter_bands(images[indices], [other for other in range(BAND_COUNT) if other != band])),
                labels[indices],
            )
            for band in bands
        ]
        costs = compute_log_odds(logits[indices], labels[indices]) - np.stack(ablated_margins)
        return (costs[1:] - costs[:-1] * (costs[:-1].mean(1, keepdims=True) > 0)) / margin_scale

    @cache
    def predict_from_band(band: int) -> np.ndarray:
        return classify(filter_bands(images[all_test_indices], [band])).argmax(1)

    table = []
    for indices in indices_by_class:
        label = labels[indices[0]]
        selection_indices, test_indices = np.split(indices, [len(indices) // 3])
        selection_costs = compute_excess_costs(selection_indices, range(FIRST_TESTED_BAND - 1, BAND_COUNT))
        band = FIRST_TESTED_BAND + int(selection_costs.mean(1).argmax())
        excess_costs = compute_excess_costs(test_indices, [band - 1, band])[0]
        excess_cost = float(excess_costs.mean())
        lower_bound = compute_confidence_lower_bound(excess_costs, len(indices_by_class))
        class_mask = labels[all_test_indices] == label
        recall = float(np.mean(predictions[class_mask] == label))
        band_recall = float(np.mean(predict_from_band(band)[class_mask] == label))
        table.append(
            {
                "class": class_names[label],
                "cycles_a_photo": f"{band * band_width:g} to {(band + 1) * band_width:g}",
                "band": band,
                "beyond_control": excess_cost,
                "beyond_control_at_least": lower_bound,
                "true_positives": recall,
                "true_positives_alone": band_recall,
                "false_positives": float(np.mean(predictions[~class_mask] == label)),
                "false_positives_alone": float(np.mean(predict_from_band(band)[~class_mask] == label)),
                "flagged": excess_cost >= MIN_EXCESS_COST and lower_bound > 0 and band_recall >= recall / 2,
            }
        )
    if flagged := ", ".join(f"'{row['class']}' on {row['cycles_a_photo']}" for row in table if row["flagged"]):
        return DetectorResult(True, f"These classes depend on one band, in cycles per image: {flagged}.", table)
    return DetectorResult(False, f"None of {len(table)} classes was found to depend on one frequency band.", table)
