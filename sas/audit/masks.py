"""Pixel masks for the occlusion detectors and the background swap."""

import numpy as np

from sas.data.images import Box


def build_box_mask(box: Box, size: int) -> np.ndarray:
    """Build a (size, size) mask of `box`, whose edges are fractions of `size`."""
    left, top, right, bottom = (round(edge * size) for edge in box)
    mask = np.zeros((size, size), dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


def expand_to_bounding_boxes(masks: np.ndarray) -> np.ndarray:
    """Expand masks, shape (image_count, size, size), to rectangles. A filled silhouette would reveal the shape."""

    def find_extent(axis: int) -> np.ndarray:
        projection = masks.sum(axis)
        return (projection.cumsum(1) > 0) & (projection[:, ::-1].cumsum(1)[:, ::-1] > 0)

    return find_extent(2)[:, :, None] & find_extent(1)[:, None, :]


def fill_masks(images: np.ndarray, masks: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Set the masked pixels to the RGB `color`. `images` (..., size, size, 3) broadcasts with `masks`."""
    return np.where(masks[..., None], color.astype(np.uint8), images)
