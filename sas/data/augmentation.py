"""Random crops, represented as views so that their embeddings can be cached."""

import math
import random

from PIL import Image

from sas.data.images import FULL_BOX, View, read_orientation

MIN_ASPECT_RATIO = 3 / 4
MAX_ASPECT_RATIO = 4 / 3
MAX_ATTEMPT_COUNT = 10
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


def sample_random_crop(view: View, rng: random.Random, area_range: tuple[float, float], flip: bool = True) -> View:
    """Sample a crop from the distribution of torchvision's `RandomResizedCrop` and `RandomHorizontalFlip`.

    Args:
        view: The image or crop to sample from.
        rng: The random number generator.
        area_range: The minimum and maximum crop area, as fractions of the area of `view`.
        flip: Whether to mirror the crop with probability 0.5.

    Returns:
        The crop. After `MAX_ATTEMPT_COUNT` boxes that do not fit, the largest valid center crop.
    """
    view_ratio = _read_aspect_ratio(view)
    flipped = flip and rng.random() < 0.5
    for _ in range(MAX_ATTEMPT_COUNT):
        area = rng.uniform(*area_range)
        crop_ratio = math.exp(rng.uniform(math.log(MIN_ASPECT_RATIO), math.log(MAX_ASPECT_RATIO)))
        width = math.sqrt(area * crop_ratio / view_ratio)
        height = math.sqrt(area * view_ratio / crop_ratio)
        if width <= 1 and height <= 1:
            left = rng.uniform(0, 1 - width)
            top = rng.uniform(0, 1 - height)
            return view.crop((left, top, left + width, top + height), flipped)
    width = min(1, MAX_ASPECT_RATIO / view_ratio)
    height = min(1, view_ratio / MIN_ASPECT_RATIO)
    return view.crop(((1 - width) / 2, (1 - height) / 2, (1 + width) / 2, (1 + height) / 2), flipped)


def _read_aspect_ratio(view: View) -> float:
    """Return width / height of `view`, from the file header."""
    with Image.open(view.path) as image:
        width, height = image.size
        # Pillow has already applied the orientation to the size of a TIFF.
        if image.format != "TIFF" and read_orientation(image) in TRANSPOSING_ORIENTATIONS:
            width, height = height, width
    left, top, right, bottom = view.box or FULL_BOX
    return width * (right - left) / (height * (bottom - top))
