"""`pseudo.source=crops`: the backgrounds of the shots, and background swaps."""

import os
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sas.backbones.backbone import Backbone
from sas.code_version import hash_code
from sas.config import PseudoConfig
from sas.data.dataset import Sample, group_by_label, subsample_evenly
from sas.data.images import View, encode_image, load_image
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.pseudo.compositing import composite_foreground, estimate_channel_range, inpaint_foreground
from sas.pseudo.image_cache import generate_missing_images, get_cached_image_path
from sas.pseudo.segmentation import ForegroundSegmenter
from sas.pseudo.types import PseudoImage, PseudoImages, Swap

JPEG_QUALITY = 95
MAX_CANDIDATE_COUNT = 256  # backgrounds that are considered for one swap


class BackgroundExtractor:
    """Computes and caches the foreground masks, backgrounds and swaps of up to `config.crop_shots` shots per class.

    Images are first resized and cropped as for the backbone, so that the foreground lies in the region that it sees.
    """

    def __init__(
        self,
        shots: Sequence[Sample],
        backbone: Backbone,
        config: PseudoConfig,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.shots = [
            shot
            for class_shots in group_by_label(shots).values()
            for shot in subsample_evenly(class_shots, config.crop_shots)
        ]
        self.backbone = backbone
        self.config = config
        self.distributed = distributed
        self._load_resized_image = backbone.preprocessing.load_resized_image
        self._code_hash = hash_code(__name__)
        self._mask_paths: dict[Sample, Path] = {}

    def get_shots_excluding(self, labels: Collection[int]) -> list[Sample]:
        """Return the shots whose label is not in `labels`."""
        return [shot for shot in self.shots if shot.label not in labels]

    def load_mask(self, shot: Sample) -> np.ndarray:
        """Return the foreground mask of `shot`, shape (size, size). The first call segments all shots."""
        self._generate_masks()
        return np.asarray(load_image(self._mask_paths[shot]))[..., 0] > 0

    def extract_backgrounds(self, shots: Sequence[Sample]) -> list[View]:
        """Return each of `shots` with its foreground inpainted."""

        def render_background(shot: Sample) -> Image.Image:
            return inpaint_foreground(self._load_resized_image(shot.view), self.load_mask(shot))

        paths = [self._get_cache_path(".jpg", shot) for shot in shots]
        return self._render_images(paths, shots, render_background, "Inpainting foregrounds")

    def composite_swaps(self, pairs: Sequence[tuple[Sample, PseudoImage]]) -> list[Swap]:
        """Return, for each (shot, background) pair, the shot's foreground composited onto the background."""

        def render_swap(pair: tuple[Sample, PseudoImage]) -> Image.Image:
            shot, background = pair
            target_range = None
            if source_shot := background.shot:
                source_image = self._load_resized_image(source_shot.view)
                target_range = estimate_channel_range(source_image, self.load_mask(source_shot))
            image = self._load_resized_image(shot.view)
            background_image = self._load_resized_image(background.view)
            return composite_foreground(image, self.load_mask(shot), background_image, target_range)

        paths = [self._get_cache_path(".jpg", shot, background.view) for shot, background in pairs]
        views = self._render_images(paths, pairs, render_swap, "Swapping backgrounds")
        return [Swap(view, *pair) for view, pair in zip(views, pairs, strict=True)]

    @cached_property
    def _segmenter(self) -> ForegroundSegmenter:
        return ForegroundSegmenter(self.config.object_model, self.backbone.hardware)

    def _generate_masks(self) -> None:
        """Cache the masks of all shots. Only the first call has an effect, and it is a collective operation."""

        def segment_batch(shots: list[Sample]) -> Iterator[bytes]:
            images = self.backbone.preprocessing.load_resized_images([shot.view for shot in shots])
            for mask in self._segmenter.predict_masks(images):
                yield encode_image(Image.fromarray(mask), "PNG")

        if self._mask_paths:
            return
        mask_paths = {shot: self._get_cache_path(".png", shot) for shot in self.shots}
        shots_by_path = {path: shot for shot, path in mask_paths.items()}
        generate_missing_images(
            shots_by_path, segment_batch, self.backbone.batch_size, "Segmenting foregrounds", self.distributed
        )
        self._mask_paths = mask_paths

    def _render_images[Item](
        self, paths: list[Path], items: Sequence[Item], render_image: Callable[[Item], Image.Image], description: str
    ) -> list[View]:
        """Cache `render_image(item)` as a JPEG at each item's path, unless it exists. Return views of `paths`."""

        def render_jpeg(item: Item) -> bytes:
            return encode_image(render_image(item), "JPEG", quality=JPEG_QUALITY)

        def render_batch(batch: list[Item]) -> Iterator[bytes]:
            with ThreadPoolExecutor(torch.get_num_threads()) as executor:
                yield from executor.map(render_jpeg, batch)

        self._generate_masks()  # before the work is sharded, because every process must take part
        items_by_path = dict(zip(paths, items, strict=True))
        generate_missing_images(items_by_path, render_batch, self.backbone.batch_size, description, self.distributed)
        return [View(path) for path in paths]

    def _get_cache_path(self, suffix: str, shot: Sample, *other_views: View) -> Path:
        versions = self._code_hash, self._segmenter.source.revision, self.backbone.fingerprint
        return get_cached_image_path(suffix, versions, *(view.fingerprint for view in (shot.view, *other_views)))


@dataclass(frozen=True)
class BackgroundSource:
    """Provides the backgrounds of `shots` as the candidates of every attribute."""

    extractor: BackgroundExtractor
    shots: Sequence[Sample]
    dataset_root: Path

    def collect_candidates(self, attributes: Sequence[str]) -> Mapping[str, Sequence[PseudoImage]]:
        return dict.fromkeys(attributes, self.extract_images())

    def extract_images(self) -> list[PseudoImage]:
        """Return the background of each of `shots`."""
        return [
            PseudoImage(view, {"crop_of": os.path.relpath(shot.path, self.dataset_root)}, shot)
            for shot, view in zip(self.shots, self.extractor.extract_backgrounds(self.shots), strict=True)
        ]


def assign_swap_backgrounds(
    shots: Sequence[Sample], images: PseudoImages, attributes_by_label: Mapping[int, Sequence[str]]
) -> list[tuple[Sample, PseudoImage]]:
    """Assign each shot a background from another class by consistent hashing.

    Among the next `MAX_CANDIDATE_COUNT` backgrounds in hash order, select the one that the shot's class has used least.
    Most assignments are stable when `shots` changes, so cached composites remain valid.

    Args:
        shots: The shots that provide the foregrounds.
        images: The pseudo images, by attribute.
        attributes_by_label: The spurious attributes of each shielded class.

    Returns:
        (shot, background) pairs. A shot is omitted if all of its candidates are associated with its class.
    """
    labels_by_background: dict[PseudoImage, set[int]] = defaultdict(set)
    for label, attributes in attributes_by_label.items():
        for attribute in attributes:
            for image in images[attribute]:
                labels_by_background[image].add(image.shot.label if image.shot else label)
    hashes = {image: (image.shot or image).view.fingerprint for image in labels_by_background}
    hash_ring = sorted(hashes, key=hashes.__getitem__)
    use_counts: Counter[tuple[int, PseudoImage]] = Counter()
    pairs = []
    for shot in sorted(shots, key=lambda shot: shot.view.fingerprint):
        start_index = bisect(hash_ring, shot.view.fingerprint, key=hashes.__getitem__)
        selected = None
        for offset in range(min(MAX_CANDIDATE_COUNT, len(hash_ring))):
            candidate = hash_ring[(start_index + offset) % len(hash_ring)]
            if shot.label in labels_by_background[candidate]:
                continue
            if selected is None or use_counts[shot.label, candidate] < use_counts[shot.label, selected]:
                selected = candidate
            if use_counts[shot.label, selected] == 0:
                break
        if selected:
            use_counts[shot.label, selected] += 1
            pairs.append((shot, selected))
    return pairs
