import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation

from sas.pseudo.compositing import composite_foreground, estimate_channel_range

RED = (220, 0, 0)
GREEN = (0, 200, 0)
BLUE = (0, 0, 220)
SIZE = (224, 224)
CENTER = (110, 110)


def draw_centered_square(background, color):
    """Return `background` with a square of `color` at its center, and the square's mask."""
    mask = np.zeros(SIZE, dtype=bool)
    mask[60:160, 60:160] = True
    return Image.composite(Image.new("RGB", SIZE, color), background, Image.fromarray(mask)), mask


@pytest.mark.parametrize("noise_std", [0, 20])
def test_composite_with_coarse_mask_excludes_original_background(noise_std):
    pixels = np.full((*SIZE, 3), GREEN, dtype=float)
    pixels[90:130, 90:130] = RED
    pixels[130:170, 108:113] = RED  # a thin protrusion, which must be preserved
    noisy_pixels = (pixels + np.random.default_rng(0).normal(0, noise_std, pixels.shape)).clip(0, 255).astype(np.uint8)
    mask = binary_dilation(pixels[..., 0] > 0, iterations=14)
    composite = np.asarray(composite_foreground(Image.fromarray(noisy_pixels), mask, Image.new("RGB", SIZE, BLUE)))
    assert (composite[..., 1] > 120).sum() < 0.01 * (mask & (pixels[..., 1] > 0)).sum()
    assert composite[95:125, 95:125, 0].min() > 120
    assert composite[135:165, 110, 0].min() > 120


def test_composite_keeps_interior_of_foreground_with_background_color():
    mask = np.zeros(SIZE, dtype=bool)
    mask[50:170, 50:170] = True
    composite = np.asarray(composite_foreground(Image.new("RGB", SIZE, GREEN), mask, Image.new("RGB", SIZE, BLUE)))
    assert (composite[80:140, 80:140] == GREEN).all()


def test_composite_applies_color_cast_of_target_background():
    background = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SIZE, 3), dtype=np.uint8))
    image, mask = draw_centered_square(background, (150, 100, 50))
    red_cast_image = Image.blend(image, Image.new("RGB", SIZE, "red"), 0.3)
    blue_cast_image = Image.blend(image, Image.new("RGB", SIZE, "blue"), 0.3)
    composite = composite_foreground(red_cast_image, mask, background, estimate_channel_range(blue_cast_image, mask))
    assert composite.getpixel(CENTER) == pytest.approx(blue_cast_image.getpixel(CENTER), abs=2)


@pytest.mark.parametrize("background_color", ["white", "gray", "black"])
def test_composite_keeps_foreground_color_on_uniform_background(background_color):
    background = Image.new("RGB", SIZE, background_color)
    red_image, mask = draw_centered_square(background, (200, 30, 20))
    green_image, _ = draw_centered_square(background, (40, 180, 60))
    composite = composite_foreground(red_image, mask, background, estimate_channel_range(green_image, mask))
    assert composite.getpixel(CENTER) == (200, 30, 20)
