"""HTML rendering and embedded images."""

from functools import cache
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from sas.data.images import encode_data_url

THUMBNAIL_SIZE = 144
HEATMAP_OPACITY = 0.62


def format_percent(value: float | None) -> str:
    """Format with one decimal, or as an en dash if the value was not measured."""
    return "\u2013" if value is None else f"{value:.1f}"


def render_template(template_name: str, **values: Any) -> str:
    """Render a template of `sas.report` or `sas.audit`. Values are escaped, since they include users' text."""
    return _get_environment().get_template(template_name).render(**values)


@cache  # the environment keeps its compiled templates
def _get_environment() -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader("sas.report"), PackageLoader("sas.audit")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    return environment


def encode_thumbnail(image: Image.Image) -> str:
    """Return a square thumbnail of `image` as a data URL."""
    return encode_data_url(ImageOps.fit(image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)))


def encode_heatmap(image: Image.Image, heatmap: np.ndarray) -> str:
    """Return a data URL of `image` in grayscale under `heatmap`, which has shape (rows, columns) and range [0, 1]."""
    resized_heatmap = Image.fromarray(np.uint8(255 * heatmap)).resize(image.size, Image.Resampling.BICUBIC)
    overlay = ImageOps.colorize(resized_heatmap, black="#000018", mid="#d0301c", white="#fff060")
    return encode_thumbnail(Image.blend(image.convert("L").convert("RGB"), overlay, HEATMAP_OPACITY))
