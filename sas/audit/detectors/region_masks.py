"""Region occlusion: is an image region that should be irrelevant necessary or sufficient for the prediction?"""

from collections.abc import Mapping

import numpy as np
from scipy.special import softmax

from sas.audit.dataset import NotApplicableError, Predictor
from sas.audit.detectors.base import (
    DetectorContext,
    DetectorResult,
    compute_confidence_lower_bound,
    compute_log_odds,
    compute_margin_scale,
)
from sas.audit.masks import build_box_mask, expand_to_bounding_boxes, fill_masks
from sas.data.images import Box
from sas.evaluation.estimates import compute_balancing_weights

MIN_EXCESS_COST = 0.10  # relative to the margin scale
MIN_ACCURACY_ABOVE_CHANCE = 0.10
MIN_IMAGE_COUNT = 8
CORNER_BOXES: dict[str, Box] = {
    "top left corner": (0, 0, 0.15, 0.15),
    "top right corner": (0.85, 0, 1, 0.15),
    "bottom left corner": (0, 0.85, 0.15, 1),
    "bottom right corner": (0.85, 0.85, 1, 1),
}


def detect_region_shortcut(context: DetectorContext) -> DetectorResult:
    """Test the border and the corners, plus `pixels.box` and the background if they are given."""
    indices, images, labels = context.sample_test_images(context.config.pixels.photos, "Masking regions in")
    size = images.shape[1]
    regions = build_standard_regions(size)
    if box := context.config.pixels.box:
        regions["given box"] = build_box_mask(box, size)
    if load_masks := context.require_images().load_foreground_masks:
        regions["background"] = ~expand_to_bounding_boxes(load_masks(indices))
    return analyze_regions(context.classify_images, images, labels, regions, context.fill_color, context.config.seed)


def build_standard_regions(size: int) -> dict[str, np.ndarray]:
    """Build (size, size) masks of the border and the four corners."""
    corners = {name: build_box_mask(box, size) for name, box in CORNER_BOXES.items()}
    return {"border": ~build_box_mask((0.1, 0.1, 0.9, 0.9), size), **corners}


def analyze_regions(
    classify: Predictor,
    images: np.ndarray,
    labels: np.ndarray,
    regions: Mapping[str, np.ndarray],
    fill_color: np.ndarray,
    seed: int = 0,
) -> DetectorResult:
    """Classify the images without each region, and with only that region.

    Any occlusion is out of distribution, so each image's control is the same mask at a random cyclic offset.

    Args:
        classify: Maps images to logits.
        images: uint8, shape (image_count, size, size, 3).
        labels: Class indices, shape (image_count,).
        regions: Masks of shape (size, size) or (image_count, size, size), by name.
        fill_color: The RGB color of occluded pixels.
        seed: Seeds the control offsets.
    """
    present_labels = np.unique(labels)
    if len(images) < MIN_IMAGE_COUNT or len(present_labels) < 2:
        raise NotApplicableError(f"It requires at least {MIN_IMAGE_COUNT} held-out images, of two or more classes.")
    rng = np.random.default_rng(seed)
    weights = len(labels) * compute_balancing_weights(labels)
    logits = classify(images)
    predictions = logits.argmax(1)
    margin_scale = compute_margin_scale(logits, labels)
    chance = 1 / len(present_labels)
    control_margins: dict[bytes, np.ndarray] = {}  # regions of the same shape, such as the corners, share a control
    table = []
    for name, region in regions.items():
        masks = np.broadcast_to(region, images.shape[:3])
        shape_key = masks[:, masks.any((0, 2))][:, :, masks.any((0, 1))].tobytes()
        if shape_key not in control_margins:
            shifted = np.stack([np.roll(mask, rng.integers(len(mask), size=2).tolist(), (0, 1)) for mask in masks])
            control_margins[shape_key] = compute_log_odds(classify(fill_masks(images, shifted, fill_color)), labels)
        occluded_logits = classify(fill_masks(images, masks, fill_color))
        occluded_predictions = occluded_logits.argmax(1)
        excess_costs = weights * (control_margins[shape_key] - compute_log_odds(occluded_logits, labels)) / margin_scale
        lower_bound = compute_confidence_lower_bound(excess_costs, len(regions))
        is_necessary = excess_costs.mean() >= MIN_EXCESS_COST and lower_bound > 0

        # A nearly blank image biases all predictions toward one class. Centering the logits removes that bias.
        isolated_logits = classify(fill_masks(images, ~masks, fill_color))[:, present_labels]
        isolated_predictions = present_labels[(isolated_logits - weights @ isolated_logits / len(labels)).argmax(1)]
        gains = weights * (isolated_predictions == labels) - chance
        is_sufficient = (
            gains.mean() >= MIN_ACCURACY_ABOVE_CHANCE and compute_confidence_lower_bound(gains, len(regions)) > 0
        )

        accuracy_drops = (predictions == labels).astype(int) - (occluded_predictions == labels)
        probability_drops = (softmax(logits, 1) - softmax(occluded_logits, 1))[np.arange(len(labels)), labels]
        table.append(
            {
                "region": name,
                "accuracy_drop": float(np.mean(weights * accuracy_drops)),
                "changed": float(np.mean(predictions != occluded_predictions)),
                "probability_drop": float(np.mean(weights * probability_drops)),
                "beyond_control": float(excess_costs.mean()),
                "beyond_control_at_least": lower_bound,
                "accuracy_alone": float(gains.mean() + chance),
                "chance": chance,
                "flagged": bool(is_necessary or is_sufficient),
            }
        )
    if flagged := ", ".join(str(row["region"]) for row in table if row["flagged"]):
        return DetectorResult(True, f"These regions are necessary or sufficient for the prediction: {flagged}.", table)
    return DetectorResult(False, f"On {len(images)} images, no region was necessary or sufficient.", table)
