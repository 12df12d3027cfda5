"""Detection of images that decode without an error, but not to what the user probably expects."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from sas.data.images import (
    DECODER_THREAD_COUNT,
    DECODING_ERRORS,
    JPEG_END_MARKER,
    convert_to_rgb,
    decode_image,
    has_high_bit_depth,
)
from sas.errors import SasError, format_truncated_list
from sas.utils.files import hash_file
from sas.utils.progress import track_progress

MAX_BLACK_LEVEL = 16
MAX_UNDERSCALED_LEVEL = 64  # 14-bit values in a 16-bit file
MIN_OPAQUE_ALPHA = 250
MIN_VISIBLE_FRACTION = 0.01
MAX_CROPPED_FRACTION = 0.4


class ImageIssue(Enum):
    """The values complete the sentence "N images ..."."""

    TRUNCATED = "are truncated JPEG files, whose missing end is decoded as gray"
    MULTI_FRAME = "have several pages or frames, of which only the first is used"
    UNDERSCALED = (
        "have 16 bits or floating-point values but use little of that range, as 12-bit sensor data does, so they "
        "decode to nearly black (12 bits: at most 16 of 255). Rescale them to the full range"
    )
    BLACK = f"are nearly black (at most {MAX_BLACK_LEVEL} of 255)"
    TRANSLUCENT = (
        "have no opaque pixel, so they fade to white. If band 4 is data, such as near-infrared, save them as RGB"
    )
    INVISIBLE = "are nearly blank once their transparent pixels become white"


class ImageInspection(NamedTuple):
    issues: tuple[ImageIssue, ...] = ()
    aspect_ratio: float = 1.0  # the long side over the short side
    error: str | None = None


def inspect_images(paths: Iterable[Path], decode_all: bool) -> dict[Path, ImageInspection]:
    """Inspect each file. Without `decode_all`, an opaque 8-bit file with an intact end is read only for its header."""
    unique_paths = list(dict.fromkeys(paths))
    inspections = {}
    inspect = _inspect_file if decode_all else _inspect_suspect_file
    with (
        ThreadPoolExecutor(DECODER_THREAD_COUNT) as executor,
        track_progress("Inspecting images", len(unique_paths)) as advance,
    ):
        for path, inspection in zip(unique_paths, executor.map(inspect, unique_paths), strict=True):
            inspections[path] = inspection
            advance(1)
    return inspections


def describe_issues(inspections: dict[Path, ImageInspection]) -> dict[ImageIssue, str]:
    """Return one message, with a count and file names, per issue that occurs."""
    messages = {}
    for issue in ImageIssue:
        names = [f"{path.parent.name}/{path.name}" for path, result in inspections.items() if issue in result.issues]
        if names:
            messages[issue] = f"{len(names)} images {issue.value}: {format_truncated_list(names)}."
    return messages


def describe_center_crop(inspections: dict[Path, ImageInspection]) -> list[str]:
    """Return a warning if a square center crop discards much of the median image."""
    cropped_fraction = 1 - 1 / median(inspection.aspect_ratio for inspection in inspections.values())
    if cropped_fraction <= MAX_CROPPED_FRACTION:
        return []
    return [
        f"The backbone's center crop discards {cropped_fraction:.0%} of the median image. To keep whole images, "
        "set backbone to a SigLIP model, such as google/siglip-base-patch16-224."
    ]


def _inspect_suspect_file(path: Path) -> ImageInspection:
    try:
        with path.open("rb") as file, Image.open(file) as image:
            is_suspect = has_high_bit_depth(image) or image.has_transparency_data or _has_several_frames(image)
            if image.format == "JPEG":
                file.seek(-len(JPEG_END_MARKER), 2)
                is_suspect |= file.read() != JPEG_END_MARKER
            aspect_ratio = max(image.size) / min(image.size)
    except DECODING_ERRORS:
        return ImageInspection()  # `check_images` reports it
    return _inspect_content(path, hash_file(path)) if is_suspect else ImageInspection(aspect_ratio=aspect_ratio)


@lru_cache(maxsize=100_000)  # a run inspects its images at its start and for its results
def _inspect_content(path: Path, content_hash: str) -> ImageInspection:
    return _inspect_file(path)


def _inspect_file(path: Path) -> ImageInspection:
    try:
        image, is_truncated = decode_image(path)
        rgb_image = convert_to_rgb(image, path)
    except SasError as error:
        return ImageInspection(error=str(error))
    issues = [ImageIssue.TRUNCATED] if is_truncated else []
    with suppress(*DECODING_ERRORS), Image.open(path) as file:
        if _has_several_frames(file):
            issues.append(ImageIssue.MULTI_FRAME)
    pixels = np.asarray(rgb_image)
    if has_high_bit_depth(image) and pixels.max() <= MAX_UNDERSCALED_LEVEL:
        issues.append(ImageIssue.UNDERSCALED)
    elif pixels.max() <= MAX_BLACK_LEVEL:
        issues.append(ImageIssue.BLACK)
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.max() < MIN_OPAQUE_ALPHA:
            issues.append(ImageIssue.TRANSLUCENT)
        elif alpha.min() == 0 and (pixels.min(axis=2) < 255 - MAX_BLACK_LEVEL).mean() < MIN_VISIBLE_FRACTION:
            issues.append(ImageIssue.INVISIBLE)
    return ImageInspection(tuple(issues), max(image.size) / min(image.size))


def _has_several_frames(image: Image.Image) -> bool:
    # The extra frames of a camera's MPO file are previews and depth maps.
    return image.format != "MPO" and getattr(image, "is_animated", False)
