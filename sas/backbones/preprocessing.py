"""Resize and normalize images for a backbone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sas.data.images import View
from sas.utils.parallel import map_in_threads
from sas.utils.tensors import to_device

# More elongated images are cropped before resizing, which would otherwise allocate gigabytes.
MAX_ASPECT_RATIO = 20


@dataclass(frozen=True)
class Preprocessing:
    """A backbone's input transform. The field names are stored in `results.json` and in cache keys."""

    size: int
    short_side: int | None  # resize to it and center-crop (CLIP); None ignores the aspect ratio (SigLIP)
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]  # the standard deviation of each channel
    round_margin: bool = False  # torchvision rounds an odd margin, and transformers rounds it down

    def resize(self, image: Image.Image, squash: bool = False) -> Image.Image:
        """Resize `image` to (size, size). With `squash`, ignore the aspect ratio instead of cropping."""
        if squash or self.short_side is None:
            return image.resize((self.size, self.size), self.resample)
        min_side = min(image.size)
        image = self._center_crop(image, *(min(side, MAX_ASPECT_RATIO * min_side) for side in image.size))
        width, height = (self.short_side * side // min_side for side in image.size)
        return self._center_crop(image.resize((width, height), self.resample), self.size, self.size)

    def load_resized_image(self, view: View) -> Image.Image:
        """Decode and resize `view`. A view with a crop box is not cropped again."""
        return self.resize(view.load(), squash=view.box is not None)

    def load_resized_images(self, views: Sequence[View]) -> list[Image.Image]:
        return list(map_in_threads(self.load_resized_image, views))

    def iterate_pixel_values(self, views: Sequence[View], batch_size: int, device: torch.device) -> Iterator[Tensor]:
        """Yield `normalize_images` of each batch of `views`, while threads decode the following two batches."""

        def iterate_batches(convert_image: Callable[[np.ndarray], np.ndarray]) -> Iterator[Tensor]:
            arrays = map_in_threads(
                lambda view: convert_image(np.asarray(self.load_resized_image(view))), views, 2 * batch_size
            )
            return (torch.from_numpy(np.stack(batch)) for batch in batched(arrays, batch_size, strict=False))

        if device.type != "cpu":  # bytes are a quarter of the transfer
            return (self.normalize_images(images, device) for images in iterate_batches(np.asarray))
        # The decoding threads also normalize, by table lookup. torch's threads would compete with them for the CPUs.
        levels = torch.arange(256, dtype=torch.uint8)[None, None, :, None].expand(-1, -1, -1, 3)
        tables = self.normalize_images(levels, device).view(3, 256).numpy()
        return iterate_batches(lambda image: np.stack([tables[index].take(image[..., index]) for index in range(3)]))

    def stack_images(self, images: Sequence[Image.Image | np.ndarray]) -> Tensor:
        """Stack resized images into a uint8 tensor (images, size, size, 3)."""
        return torch.from_numpy(np.stack([np.asarray(image) for image in images]))

    def normalize_images(self, images: Sequence[Image.Image] | Tensor, device: torch.device) -> Tensor:
        """Return pixel values (images, 3, size, size) of resized images or of the output of `stack_images`."""
        image_bytes = to_device(images if isinstance(images, Tensor) else self.stack_images(images), device)
        mean, deviation = to_device([self.mean, self.deviation], device)[..., None, None]
        return (image_bytes.permute(0, 3, 1, 2).contiguous() / 255 - mean) / deviation

    def _center_crop(self, image: Image.Image, width: int, height: int) -> Image.Image:
        margins = (image.width - width) / 2, (image.height - height) / 2
        left, top = (round(margin) if self.round_margin else int(margin) for margin in margins)
        return image.crop((left, top, left + width, top + height))
