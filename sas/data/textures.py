"""Backgrounds cropped from the public-domain textures that scikit-image includes."""

import random
from functools import cache

import skimage.data
from PIL import Image, ImageOps

# The textures are grayscale, so each has a color for black and a color for white.
TEXTURES = {"grass": ("#0b2a08", "#8fc653"), "brick": ("#5a1208", "#f0c0a0"), "gravel": ("#1c1a18", "#cfc6b8")}


def render_texture(name: str, size: tuple[int, int], rng: random.Random, held_out: bool = False) -> Image.Image:
    """Return a random square crop of a texture.

    Args:
        name: A key of `TEXTURES`.
        size: The width and height of the result.
        rng: The random number generator.
        held_out: Crop from the texture's right half instead of its left, so that splits share no pixels.
    """
    texture = _load_colorized_texture(name)
    half_width = texture.width // 2
    side = rng.randint(half_width * 3 // 4, half_width)
    left = (half_width if held_out else 0) + rng.randint(0, half_width - side)
    top = rng.randint(0, texture.height - side)
    return texture.crop((left, top, left + side, top + side)).resize(size, Image.Resampling.BICUBIC)


@cache
def _load_colorized_texture(name: str) -> Image.Image:
    grayscale = Image.fromarray(getattr(skimage.data, name)())
    return ImageOps.colorize(ImageOps.autocontrast(grayscale), *TEXTURES[name])
