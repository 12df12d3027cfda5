"""Conversion of a classifier's own transform to a `Preprocessing`, which can be hashed, stored and exported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sas.backbones.preprocessing import Preprocessing
from sas.errors import SasError

Transform = Callable[[Image.Image], Tensor]

# Mean absolute difference on a scale of 0 to 255. Pillow's and torch's resampling differ by less than one level.
MAX_MEAN_PIXEL_ERROR = 1.0
CONVNEXT_MIN_UNCROPPED_SIZE = 384


@dataclass(frozen=True)
class ClassifierPreprocessing(Preprocessing):
    """Also supports resizing to a square of `square_side` pixels before the center crop, as DeiT does."""

    square_side: int | None = None

    def resize(self, image: Image.Image, squash: bool = False) -> Image.Image:
        if squash or self.square_side is None:
            return super().resize(image, squash)
        return self._center_crop(image.resize((self.square_side,) * 2, self.resample), self.size, self.size)


def convert_torchvision_transform(transform: Any) -> ClassifierPreprocessing:
    """Convert a torchvision or timm `Compose`, or the `transforms()` of torchvision's pretrained weights."""
    resize_step = crop_size = normalize_step = None
    for step in getattr(transform, "transforms", [transform]):
        step_name = type(step).__name__
        if step_name.startswith("Random"):
            raise SasError(f"transform contains {step_name}. Pass the deterministic transform used for evaluation.")
        if step_name in ("Resize", "ImageClassification"):
            resize_step = step
        if step_name in ("CenterCrop", "ImageClassification"):
            crop_size = step.size if step_name == "CenterCrop" else step.crop_size
        if step_name in ("Normalize", "ImageClassification"):
            normalize_step = step
    if resize_step is None:
        raise _build_unsupported_error()
    resize_size = np.atleast_1d(getattr(resize_step, "resize_size", None) or resize_step.size).tolist()
    interpolation = getattr(resize_step.interpolation, "name", resize_step.interpolation)
    preprocessing = ClassifierPreprocessing(
        size=int(np.atleast_1d(crop_size or resize_size)[0]),
        short_side=resize_size[0] if len(resize_size) == 1 else None,
        square_side=resize_size[0] if len(resize_size) == 2 else None,
        resample=int(Image.Resampling[interpolation.upper()] if isinstance(interpolation, str) else interpolation),
        mean=_to_channel_values(normalize_step.mean if normalize_step else 0),
        deviation=_to_channel_values(normalize_step.std if normalize_step else 1),
        round_margin=True,
    )
    _check_equivalent(preprocessing, transform)
    return preprocessing


def convert_image_processor(processor: Any) -> ClassifierPreprocessing:
    """Convert a transformers image processor."""
    short_side = processor.size.get("shortest_edge")
    square_side = processor.size.get("height")
    size = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else short_side or square_side
    if size is None:
        raise _build_unsupported_error()
    if short_side and getattr(processor, "crop_pct", None):  # ConvNeXt's processor, which ResNet and RegNet use too
        is_cropped = short_side < CONVNEXT_MIN_UNCROPPED_SIZE
        short_side = int(short_side / processor.crop_pct) if is_cropped else None
    preprocessing = ClassifierPreprocessing(
        size=size,
        short_side=short_side,
        square_side=square_side,
        resample=int(processor.resample),
        mean=_to_channel_values(processor.image_mean if processor.do_normalize else 0),
        deviation=_to_channel_values(processor.image_std if processor.do_normalize else 1),
    )
    _check_equivalent(preprocessing, lambda image: processor(images=image, return_tensors="pt").pixel_values[0])
    return preprocessing


def _to_channel_values(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().expand(3).tolist())


def _check_equivalent(preprocessing: ClassifierPreprocessing, transform: Transform) -> None:
    """Raise unless both give the same pixels for a non-square test image, so that no step is silently ignored."""
    size = preprocessing.size
    blocks = np.random.default_rng(0).integers(32, 224, (12, 16, 3), dtype=np.uint8)
    image = Image.fromarray(blocks).resize((size * 2, size * 3 // 2), Image.Resampling.BILINEAR)
    expected_pixels = transform(image)
    pixels = preprocessing.normalize_images([preprocessing.resize(image)], torch.device("cpu"))[0]
    if not isinstance(expected_pixels, Tensor) or expected_pixels.shape != pixels.shape:
        raise _build_unsupported_error()
    errors = (pixels - expected_pixels).abs() * 255 * torch.tensor(preprocessing.deviation)[:, None, None]
    if errors.mean() > MAX_MEAN_PIXEL_ERROR:
        raise _build_unsupported_error()


def _build_unsupported_error() -> SasError:
    return SasError(
        "The classifier's preprocessing is not supported. Expected a resize, an optional square center crop, scaling "
        "to [0, 1] and an optional normalization of RGB channels. Move any other step into the model."
    )
