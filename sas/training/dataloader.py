"""Deterministic training batches: sampling, augmentation and decoding."""

import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from sas.backbones.backbone import ImageBatch, precompute_embeddings
from sas.backbones.compilation import compile_function
from sas.backbones.preprocessing import Preprocessing
from sas.config import TrainConfig
from sas.data.augmentation import sample_random_crop
from sas.data.dataset import Sample, get_views
from sas.data.images import View
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.methods.method import Method
from sas.shielding.local_loss import PseudoImageIndex
from sas.training.frozen_outputs import FrozenOutputCache
from sas.training.objective import LocalLossInputs, TrainingBatch
from sas.training.schedule import Schedule
from sas.utils.files import derive_seed
from sas.utils.parallel import get_allowed_cpu_count, map_in_threads
from sas.utils.tensors import to_device

MAX_WORKER_COUNT = 16
IMAGES_PER_WORKER = 2  # of each batch


def sample_fixed_views(view: View, config: TrainConfig) -> list[View]:
    """Return `view` and `config.views - 1` crops, seeded by its content so that runs share their embeddings."""
    rng = random.Random(derive_seed(view.fingerprint))
    crop_count = (config.views or 1) - 1
    return [view, *(sample_random_crop(view, rng, config.crop_area, config.flip) for _ in range(crop_count))]


@dataclass(frozen=True, kw_only=True)
class _HostBatch:
    """One process's shard of a batch, before it is copied to the device."""

    labels: list[int]
    draws: list[PseudoImageIndex | None]
    views: list[View]  # the real images, then the pseudo images
    resized_images: Tensor | None  # (views, size, size, 3), unless their features are cached
    batch_fraction: float
    global_batch_size: int


@dataclass(frozen=True, kw_only=True)
class _BatchDataset(Dataset):
    """Maps a step to its batch. It has no mutable state, so any worker can load any batch."""

    shots: Sequence[Sample]
    pseudo: LocalLossInputs | None
    schedule: Schedule
    fixed_views: dict[View, list[View]]  # the augmentations of each image; empty for a new random crop at every step
    preprocessing: Preprocessing | None  # None if the features are cached
    local_slice: slice

    def __getitem__(self, step: int) -> _HostBatch:
        """Sample the global batch and return this process's shard, so that sampling ignores the process count."""
        batch = [self.shots[index] for index in self.schedule.get_batch_indices(step)]
        rng = random.Random(derive_seed(self.schedule.seed, "views", step))
        real_views = [self._augment_view(shot.view, rng) for shot in batch]
        labels = [shot.label for shot in batch]
        draws: list[PseudoImageIndex | None] = []
        pseudo_views: list[View | None] = []
        if self.pseudo:
            # A separate generator leaves the real images equal to the baseline's.
            rng = random.Random(derive_seed(self.schedule.seed, "pseudo", step))
            draws = self.pseudo.sampler.sample_pseudo_images(labels, rng)
            pseudo_views = [
                self._augment_view(self.pseudo.images[draw.attribute][draw.image], rng) if draw else None
                for draw in draws
            ]
        # A process with an empty shard loads one image with weight zero, to join gradient synchronization.
        real_slice = self.local_slice if batch[self.local_slice] else slice(1)
        drawn_views = [view for view in pseudo_views[self.local_slice] if view]
        if self.schedule.config.compile and drawn_views:  # a static local batch has a pseudo image for every image
            drawn_views = [view or drawn_views[0] for view in pseudo_views[self.local_slice]]
        views = real_views[real_slice] + drawn_views
        resized_images = None
        if self.preprocessing:
            # Worker processes already occupy the allowed CPUs.
            map_views = map if get_worker_info() else map_in_threads
            resized_images = self.preprocessing.stack_images([*map_views(self.preprocessing.load_resized_image, views)])
        return _HostBatch(
            labels=labels[real_slice],
            draws=draws[self.local_slice],
            views=views,
            resized_images=resized_images,
            batch_fraction=len(batch[self.local_slice]) / len(batch),
            global_batch_size=len(batch),
        )

    def _augment_view(self, view: View, rng: random.Random) -> View:
        if self.fixed_views:
            return rng.choice(self.fixed_views[view])
        return sample_random_crop(view, rng, self.schedule.config.crop_area, self.schedule.config.flip)


class BatchLoader:
    """Augments shots and pseudo images, and returns cached features if the method does not need pixels."""

    def __init__(
        self,
        method: Method,
        class_count: int,
        shots: Sequence[Sample],
        pseudo: LocalLossInputs | None,
        schedule: Schedule,
        local_slice: slice,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Embed the fixed views, if any. `local_slice` selects this process's shard of each global batch."""
        backbone = self.backbone = method.backbone
        self.needs_pixels = method.needs_pixels
        self.pseudo = pseudo
        config = schedule.config
        self.static_class_count = class_count if config.compile else None
        self.encode_images = (
            compile_function(backbone.encode_images, backbone.device) if config.compile else backbone.encode_images
        )
        fixed_views = {}
        if config.views:
            fixed_views = {view: [view] for views in (pseudo.images.values() if pseudo else []) for view in views}
            fixed_views |= {view: sample_fixed_views(view, config) for view in get_views(shots)}
        cached_views = [] if method.needs_pixels else [view for views in fixed_views.values() for view in views]
        features = precompute_embeddings(backbone, cached_views, distributed, "Embedding training views")
        self.features = dict(zip(cached_views, features, strict=True))
        self.frozen_outputs = None
        if fixed_views and (method.reads_frozen_features or method.frozen_block_count):
            self.frozen_outputs = FrozenOutputCache(backbone, method.frozen_block_count)
        self.dataset = _BatchDataset(
            shots=shots,
            pseudo=pseudo,
            schedule=schedule,
            fixed_views=fixed_views,
            preprocessing=None if cached_views else backbone.preprocessing,
            local_slice=local_slice,
        )
        # On a CPU, workers would only take cores from the model. Only Linux can fork them.
        self.worker_count = 0
        if not cached_views and backbone.device.type != "cpu" and sys.platform == "linux":
            self.worker_count = min(
                MAX_WORKER_COUNT, get_allowed_cpu_count(), 2 + config.batch_size // IMAGES_PER_WORKER
            )

    def iterate_batches(self, steps: range) -> Iterator[TrainingBatch]:
        """Return the batch of each of `steps`, on the device."""
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=steps,
            num_workers=self.worker_count,
            # Python's default would run the user's script again in every worker, and import torch again.
            multiprocessing_context="fork" if self.worker_count else None,
            generator=torch.Generator(),  # leaves the global generator's state unchanged
        )
        return map(self._to_training_batch, loader)

    def _build_image_batch(self, batch: _HostBatch) -> ImageBatch:
        if batch.resized_images is None:
            return ImageBatch(features=torch.stack([self.features[view] for view in batch.views]))
        pixels = self.backbone.preprocessing.normalize_images(batch.resized_images, self.backbone.device)
        if not self.needs_pixels:
            return ImageBatch(features=self.encode_images(pixels))
        return self.frozen_outputs.build_batch(batch.views, pixels) if self.frozen_outputs else ImageBatch(pixels)

    def _to_training_batch(self, batch: _HostBatch) -> TrainingBatch:
        device = self.backbone.device
        real_count = len(batch.labels)
        local_batch = None
        if self.pseudo:
            local_batch = self.pseudo.sampler.build_batch(batch.labels, batch.draws, device, self.static_class_count)
        images = self._build_image_batch(batch)
        real_images = images.select(slice(real_count))
        pseudo_images = images.select(slice(real_count, None)) if local_batch else None
        return TrainingBatch(
            real_images,
            to_device(batch.labels, device),
            batch.batch_fraction,
            batch.global_batch_size,
            local_batch,
            pseudo_images,
        )
