"""SAS for a custom training loop."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched, chain
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, distributed

from sas.data.classes import build_pseudo_category
from sas.data.images import View
from sas.errors import SasError
from sas.shielding.local_loss import LocalBatch, LocalLossSampler, local_contrastive_loss
from sas.shielding.refit import NO_SHOT, ModelOutputs, Refit, RefitData, fit_refit, to_index_tensor
from sas.utils.files import derive_seed

REFIT_BATCH_SIZE = 32


class SwapPair(NamedTuple):
    """A training image, and its foreground on a background of another class."""

    original_view: View
    swapped_view: View
    label: int


class Shield:
    """Adds pseudo images to a batch and pseudo categories to the classes, so that one forward pass gives both losses.

    Args:
        class_count: the number of real classes.
        attributes: the spurious attributes of each shielded class, by label.
        images: each attribute's pseudo images.
        preprocess: converts a PIL image to the model's input (3, height, width).
        weight: lambda. With zero, training is exactly the baseline's.
        selected: the labels that get the local loss; all shielded ones by default.
        seed: seeds the sampling and augmentation of pseudo images.
        swaps: the background swaps that `refit` uses.
        new_labels: the labels of a base-to-new run's new classes, which have no shots and which `refit` leaves alone.
    """

    def __init__(
        self,
        class_count: int,
        attributes: Mapping[int, Sequence[str]],
        images: Mapping[str, Sequence[View]],
        preprocess: Callable[[Image.Image], Tensor],
        weight: float = 1.0,
        selected: Iterable[int] | None = None,
        seed: int = 0,
        swaps: Sequence[SwapPair] = (),
        new_labels: Collection[int] = (),
    ) -> None:
        self.class_count = class_count
        self.attributes = attributes
        self.images = images
        self.preprocess = preprocess
        self.weight = weight
        self.swaps = swaps
        self.trained_labels = to_index_tensor([label for label in range(class_count) if label not in new_labels])
        selected_labels = attributes if selected is None else selected
        selected_attributes = {label: attributes[label] for label in selected_labels} if weight else {}
        self._sampler = LocalLossSampler(
            selected_attributes, {attribute: len(views) for attribute, views in images.items()}
        )
        self.names = list(dict.fromkeys(chain.from_iterable(selected_attributes.values())))
        self.prompts = [build_pseudo_category(name).prompt for name in self.names]
        self._rng = random.Random(derive_seed(seed, distributed.get_rank() if distributed.is_initialized() else 0))
        self._pending: tuple[int, LocalBatch | None] | None = None

    def extend(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Append one pseudo image per image of a selected class to `pixels` (images, 3, height, width)."""
        label_list = labels.tolist()
        batch = self._sampler.build_batch(
            label_list, self._sampler.sample_pseudo_images(label_list, self._rng), pixels.device
        )
        self._pending = len(pixels), batch
        if batch is None:
            return pixels
        pseudo_views = [self.images[draw.attribute][draw.image] for draw in batch.draws]
        return torch.cat([pixels, self._load_pixel_values(pseudo_views).to(pixels)])

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the real images' logits (images, classes) and the weighted local loss.

        `logits` scores the output of `extend` against the classes followed by `prompts`.
        The loss is divided by this process's batch size, so that gradient averaging divides by the global size.
        """
        if self._pending is None:
            raise SasError("Call shield.extend(pixels, labels) before each shield.split(logits).")
        real_count, batch = self._pending
        self._pending = None
        expected_shape = real_count + (len(batch.draws) if batch else 0), self.class_count + len(self.names)
        if logits.shape != expected_shape:
            raise SasError(
                f"Expected logits of shape {expected_shape}, and got {tuple(logits.shape)}. "
                "Score what shield.extend returned against your classes followed by shield.prompts."
            )
        real_logits = logits[:real_count, : self.class_count]
        if batch is None:
            return real_logits, logits.new_zeros(())
        columns = [*batch.labels, *(self.class_count + self.names.index(name) for name in batch.attributes)]
        local_logits = torch.cat([logits[batch.image_indices], logits[real_count:]])[:, columns].gather(
            1, batch.candidates
        )
        return real_logits, self.weight * local_contrastive_loss(local_logits, batch.targets, batch.valid) / real_count

    @torch.no_grad()
    def refit(self, model: Callable[[Tensor], tuple[Tensor, Tensor]], batches: Iterable[Sequence[Tensor]]) -> Refit:
        """Fit the neutral refit of a trained model. Apply it as `refit(logits, features)`.

        `model(pixels)` returns logits (images, classes) and features. `batches` are all the shots as (pixels, labels).
        """
        outputs = [(*model(pixels), labels) for pixels, labels in batches]
        logits, features, labels = (torch.cat(tensors) for tensors in zip(*outputs, strict=True))
        if logits.shape[1] != self.class_count or labels.unique().tolist() != self.trained_labels.tolist():
            raise SasError(
                f"The refit needs logits of just the {self.class_count} classes, and shots of every one "
                "except the new classes of a base-to-new run."
            )
        attributes = chain.from_iterable(self.attributes.values())
        backgrounds = list(dict.fromkeys(view for attribute in attributes for view in self.images[attribute]))
        if not backgrounds:
            return Refit(torch.zeros(features.shape[1], self.class_count), torch.zeros(self.class_count), 1.0, 0.0)
        # The caller's shots cannot be matched to the run's, so the swaps' original images are added as shots.
        views = [
            *(swap.original_view for swap in self.swaps),
            *(swap.swapped_view for swap in self.swaps),
            *backgrounds,
        ]
        chunks = batched(views, REFIT_BATCH_SIZE, strict=False)
        extra_outputs = [model(self._load_pixel_values(chunk).to(features.device)) for chunk in chunks]
        logits, features = (
            torch.cat(tensors).cpu() for tensors in zip((logits, features), *extra_outputs, strict=True)
        )
        model_outputs = ModelOutputs(features, logits[:, self.trained_labels])
        swap_start = len(labels) + len(self.swaps)
        background_start = swap_start + len(self.swaps)
        shot_labels = torch.cat([labels.cpu(), to_index_tensor([swap.label for swap in self.swaps])])
        refit = fit_refit(
            RefitData(
                shots=model_outputs[:swap_start],
                labels=torch.searchsorted(self.trained_labels, shot_labels),
                backgrounds=model_outputs[background_start:],
                background_shot_indices=to_index_tensor([NO_SHOT] * len(backgrounds)),
                swaps=model_outputs[swap_start:background_start],
                swap_foreground_shot_indices=torch.arange(len(labels), swap_start),
                swap_background_shot_indices=to_index_tensor([NO_SHOT] * len(self.swaps)),
            )
        )
        selection = torch.eye(self.class_count)[self.trained_labels]  # gives the new classes a residual of zero
        return replace(refit, weights=refit.weights @ selection, bias=refit.bias @ selection)

    def _load_pixel_values(self, views: Sequence[View]) -> Tensor:
        with torch.random.fork_rng(devices=[]):  # a random transform must not advance the caller's generator
            torch.default_generator.manual_seed(self._rng.getrandbits(63))
            return torch.stack([self.preprocess(view.load()) for view in views])
