"""Synthetic shortcuts. Each kind has a few values, such as one background per class."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import skimage.data
from PIL import Image, ImageDraw, ImageFont

from sas.data.images import load_image
from sas.data.listing import list_images, list_subdirectories
from sas.data.textures import TEXTURES, render_texture
from sas.errors import SasError, format_suggestion

SHORTCUT_KINDS = ("background", "object", "caption", "tag", "colour")
COLORS = ("red", "blue", "yellow", "green", "magenta", "cyan")
CAPTIONS = ("ARCHIVE", "SAMPLE", "STUDIO", "PREVIEW", "DRAFT", "EXPORT")
OBJECTS = ("coffee", "rocket", "astronaut", "chelsea")  # images that scikit-image includes

# Sizes, as fractions of the image's sides.
INSET_SCALE = 0.55
OBJECT_SCALE = 0.3
TAG_SCALE = 0.18
CAPTION_HEIGHT_SCALE = 0.16
COLOR_BLEND_WEIGHT = 0.3

# Renders a background or object from (value, size, rng, held_out).
PatchRenderer = Callable[[str, tuple[int, int], random.Random, bool], Image.Image]


@dataclass(frozen=True)
class Shortcut:
    """A kind of shortcut, its values, and the source of its backgrounds or objects."""

    kind: str
    values: tuple[str, ...]
    render_patch: PatchRenderer

    def apply(self, image: Image.Image, value: str, rng: random.Random, held_out: bool) -> Image.Image:
        """Return a copy of `image` that shows the shortcut.

        Args:
            image: The RGB source image.
            value: One of `values`.
            rng: The random number generator for patches and positions.
            held_out: Use the patches that are reserved for evaluation.
        """
        width, height = image.size
        if self.kind == "colour":
            return Image.blend(image, Image.new("RGB", image.size, value), COLOR_BLEND_WEIGHT)
        if self.kind == "background":
            background = self.render_patch(value, image.size, rng, held_out)
            inset = image.resize(_scale_size(image, INSET_SCALE), Image.Resampling.LANCZOS)
            left, top = (round(rng.uniform(0.3, 0.7) * side * (1 - INSET_SCALE)) for side in image.size)
            background.paste(inset, (left, top))
            return background
        result = image.copy()
        if self.kind == "caption":
            top = round(height * (1 - CAPTION_HEIGHT_SCALE))
            font = ImageFont.load_default(max(1, 0.75 * CAPTION_HEIGHT_SCALE * min(image.size)))
            draw = ImageDraw.Draw(result)
            draw.rectangle((0, top, width, height), "black")
            draw.text((width / 2, (top + height) / 2), value, "white", font, anchor="mm")
        elif self.kind == "tag":
            result.paste(value, (0, 0, *_scale_size(image, TAG_SCALE)))
        else:
            patch = self.render_patch(value, _scale_size(image, OBJECT_SCALE), rng, held_out)
            result.paste(patch, (rng.choice([0, width - patch.width]), rng.choice([0, height - patch.height])))
        return result


def build_shortcut(kind: str, image_directory: Path | None = None) -> Shortcut:
    """Build a shortcut whose patches come from `image_directory` (one subdirectory per value) or scikit-image."""
    if kind not in SHORTCUT_KINDS:
        raise SasError(f"Unknown --kind '{kind}'. {format_suggestion(kind, SHORTCUT_KINDS)}")
    if image_directory is None:
        values = {"background": tuple(TEXTURES), "object": OBJECTS, "caption": CAPTIONS}.get(kind, COLORS)
        return Shortcut(kind, values, render_texture if kind == "background" else _render_builtin_object)
    if kind not in ("background", "object"):
        raise SasError(f"--images requires --kind background or object, but --kind is {kind}. Omit --images.")
    paths_by_value = {
        directory.name: list(list_images(directory)) for directory in list_subdirectories(image_directory)
    }
    image_counts = {value: len(paths) for value, paths in paths_by_value.items()}
    if len(image_counts) < 2 or min(image_counts.values()) < 2:
        raise SasError(
            f"--images {image_directory} must contain at least 2 subdirectories, one per {kind}, "
            f"with at least 2 images each. Image counts: {image_counts}."
        )

    def sample_patch(value: str, size: tuple[int, int], rng: random.Random, held_out: bool) -> Image.Image:
        """Sample from the even-indexed files for training and from the odd-indexed files for evaluation."""
        paths = paths_by_value[value][1::2] if held_out else paths_by_value[value][::2]
        return load_image(rng.choice(paths)).resize(size, Image.Resampling.BICUBIC)

    return Shortcut(kind, tuple(paths_by_value), sample_patch)


def _render_builtin_object(value: str, size: tuple[int, int], rng: random.Random, held_out: bool) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, value)()).resize(size, Image.Resampling.LANCZOS)


def _scale_size(image: Image.Image, scale: float) -> tuple[int, int]:
    return max(1, round(scale * image.width)), max(1, round(scale * image.height))
