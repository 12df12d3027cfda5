"""Inpainting of a foreground, and compositing of a foreground onto another background.

Every `mask` has shape (height, width) and is true on the foreground.
"""

import numpy as np
import scipy
from PIL import Image

# Lengths, as fractions of the image's longer side.
MASK_DILATION_FRACTION = 0.045  # the margin that is inpainted too, because masks are coarse
INPAINTING_SIGMA_FRACTIONS = (0.14, 0.055, 0.018)  # from coarse to fine
FEATHER_SIGMA_FRACTION = 0.005
BACKGROUND_BAND_FRACTION = 0.2  # the width of the band around the mask that gives the background's color histogram
MAX_TRIM_DEPTH_FRACTION = 0.09

COARSE_FILL_WEIGHT = 0.05  # of the previous scale's result, which dominates where few background pixels are near
HISTOGRAM_BIN_COUNT = 12  # per channel
HISTOGRAM_SIGMA_BINS = 0.6
REFINEMENT_ITERATION_COUNT = 3

IMAGE_RANGE_QUANTILES = (0.002, 0.998)  # robust to outlier pixels
BACKGROUND_RANGE_QUANTILES = (0.02, 0.98)  # also robust to foreground pixels that the mask missed
MIN_BACKGROUND_RANGE_FRACTION = 0.4  # of the image's range, in every channel


def inpaint_foreground(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Fill the dilated `mask` from the surrounding colors, by normalized convolution at several scales.

    A constant fill would leave a recognizable silhouette.
    """
    pixels = np.asarray(image, dtype=np.float32)
    background_mask = _compute_background_mask(mask)
    weights = background_mask[..., None].astype(np.float32)
    weighted_pixels = pixels * weights
    fill = weighted_pixels.sum(axis=(0, 1)) / max(1, background_mask.sum())
    for sigma_fraction in INPAINTING_SIGMA_FRACTIONS:
        sigma = sigma_fraction * max(image.size)
        blurred_pixels = scipy.ndimage.gaussian_filter(weighted_pixels, sigma, axes=(0, 1))
        blurred_weights = scipy.ndimage.gaussian_filter(weights, sigma, axes=(0, 1))
        fill = (blurred_pixels + COARSE_FILL_WEIGHT * fill) / (blurred_weights + COARSE_FILL_WEIGHT)
    return Image.fromarray(np.where(background_mask[..., None], pixels, fill).astype(np.uint8))


def composite_foreground(
    image: Image.Image, mask: np.ndarray, background: Image.Image, target_range: np.ndarray | None = None
) -> Image.Image:
    """Paste the foreground of `image` onto `background`.

    Args:
        image: The source of the foreground.
        mask: The foreground mask of `image`, shape (height, width).
        background: An image of the same size.
        target_range: `estimate_channel_range` of the image that `background` comes from, shape (2, 3). If given, the
            foreground's colors are mapped to it, so that a color cast of `image` does not carry over.

    Returns:
        The composite.
    """
    feather_sigma = FEATHER_SIGMA_FRACTION * max(image.size)
    alpha = scipy.ndimage.gaussian_filter(255 * refine_mask(image, mask).astype(np.float32), feather_sigma)
    if target_range is not None and (source_range := estimate_channel_range(image, mask)) is not None:
        source_min, source_max = source_range
        target_min, target_max = target_range
        pixels = target_min + (np.asarray(image) - source_min) * (target_max - target_min) / (source_max - source_min)
        image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    return Image.composite(image, background, Image.fromarray(alpha.round().astype(np.uint8)))


def estimate_channel_range(image: Image.Image, mask: np.ndarray) -> np.ndarray | None:
    """Estimate the minimum and maximum of each channel, which a color cast shifts away from 0 and 255.

    Returns:
        Shape (2, 3), or None if the background is so uniform that the range would reflect the foreground's colors.
    """
    pixels = np.asarray(image)
    background_mask = _compute_background_mask(mask)
    if not background_mask.any():
        return None
    channel_range = np.quantile(pixels, IMAGE_RANGE_QUANTILES, axis=(0, 1))
    image_spans = np.ptp(channel_range, axis=0)
    background_spans = np.ptp(np.quantile(pixels[background_mask], BACKGROUND_RANGE_QUANTILES, axis=0), axis=0)
    is_reliable = (background_spans > MIN_BACKGROUND_RANGE_FRACTION * image_spans).all() and (image_spans > 0).all()
    return channel_range if is_reliable else None


def refine_mask(image: Image.Image, mask: np.ndarray) -> np.ndarray:
    """Remove the pixels near the boundary of `mask` whose color is more likely in the background than in the mask.

    A coarse mask would copy a border of the original background into a swap, and the refit would learn it as a feature
    of the class.
    """
    side = max(image.size)
    histogram_shape = (HISTOGRAM_BIN_COUNT,) * 3
    channel_bins = np.asarray(image).astype(int) * HISTOGRAM_BIN_COUNT // 256
    bin_indices = np.ravel_multi_index(tuple(np.moveaxis(channel_bins, 2, 0)), histogram_shape)

    def compute_color_likelihood(region_mask: np.ndarray) -> np.ndarray:
        """Return each pixel's probability under the smoothed color histogram of `region_mask`."""
        histogram = np.bincount(bin_indices[region_mask], minlength=HISTOGRAM_BIN_COUNT**3) / max(1, region_mask.sum())
        smoothed_histogram = scipy.ndimage.gaussian_filter(histogram.reshape(histogram_shape), HISTOGRAM_SIGMA_BINS)
        return smoothed_histogram.ravel()[bin_indices]

    band_mask = ~mask & (scipy.ndimage.distance_transform_edt(~mask) < BACKGROUND_BAND_FRACTION * side)
    background_likelihood = compute_color_likelihood(band_mask)
    refined_mask = mask
    for _ in range(REFINEMENT_ITERATION_COUNT):
        foreground_likelihood = compute_color_likelihood(refined_mask)
        posterior = foreground_likelihood / (foreground_likelihood + background_likelihood + 1e-12)
        refined_mask = mask & (scipy.ndimage.gaussian_filter(posterior, 1.5 * FEATHER_SIGMA_FRACTION * side) > 0.5)
    return refined_mask | (scipy.ndimage.distance_transform_edt(mask) > MAX_TRIM_DEPTH_FRACTION * side)


def _compute_background_mask(mask: np.ndarray) -> np.ndarray:
    """Return the complement of the dilated foreground `mask`."""
    return ~scipy.ndimage.binary_dilation(mask, iterations=max(1, round(MASK_DILATION_FRACTION * max(mask.shape))))
