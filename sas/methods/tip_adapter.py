"""Tip-Adapter (Zhang et al., ECCV 2022): zero-shot logits plus logits from a key-value cache of the shots."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.augmentation import sample_random_crop
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample, get_views, group_by_label
from sas.data.images import View
from sas.methods.method import Scores
from sas.methods.utils import expand_to_label_space, gather_candidate_logits
from sas.methods.zero_shot import ZeroShot
from sas.utils.files import derive_seed

CROP_AREA_RANGE = (0.5, 1.0)
MAX_LEAVE_ONE_OUT_SHOT_COUNT = 512
# The official search grid, which excludes its upper bounds.
GRID_MINIMUM = 0.1
STRENGTH_STEP_COUNT = 20
SHARPNESS_STEP_COUNT = 200


class TipAdapter(ZeroShot):
    class Options(ZeroShot.Options):
        crops: NonNegativeInt = 0  # random crops averaged per key; 0 uses the whole image
        strength: PositiveFloat = 2.0  # initial alpha
        sharpness: PositiveFloat = 1.0  # initial beta
        most_strength: float = Field(10.0, gt=GRID_MINIMUM)  # upper bound of the search for alpha
        most_sharpness: float = Field(12.0, gt=GRID_MINIMUM)  # upper bound of the search for beta

    keys: Tensor  # (shot_count, dimension)
    labels: Tensor  # (shot_count,)
    strength: Tensor
    sharpness: Tensor

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        self.class_count = len(classes)
        self.shots: Sequence[Sample] = ()
        self.register_buffer("keys", torch.empty(0, backbone.dimension))
        self.register_buffer("labels", torch.empty(0, dtype=torch.long))
        self.register_buffer("strength", torch.tensor(options.strength))
        self.register_buffer("sharpness", torch.tensor(options.sharpness))

    def prepare(self, shots: Sequence[Sample], classes: LabelSpace) -> None:
        """Build the key-value cache from the shots."""
        features = self.backbone.embed_images([view for shot in shots for view in self._sample_crops(shot.view)])
        self.keys.data = normalize(features.unflatten(0, (len(shots), -1)).mean(1))
        self.labels = self.labels.new_tensor([shot.label for shot in shots])
        self.shots = shots

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        scores = super().forward(images, classes)
        cache_logits = self._compute_cache_logits(scores.image_features @ self.keys.T, self.sharpness)
        logits = scores.logits + self.strength * expand_to_label_space(cache_logits, classes)
        return replace(scores, logits=gather_candidate_logits(logits, candidates))

    def finish(self, validation: Sequence[Sample], classes: LabelSpace) -> None:
        """Tune `strength` and `sharpness` on `validation` or, if it is empty, by leave-one-out on the shots."""
        if validation:
            self.search_hyperparameters(validation, classes)
            return
        shots_by_label = group_by_label(self.shots)
        shot_indices = [index for index, shot in enumerate(self.shots) if len(shots_by_label[shot.label]) > 1]
        shot_indices = shot_indices[:: 1 + len(shot_indices) // MAX_LEAVE_ONE_OUT_SHOT_COUNT]
        if shot_indices:
            key_mask = 1.0 - one_hot(self.labels.new_tensor(shot_indices), len(self.shots))
            self.search_hyperparameters([self.shots[index] for index in shot_indices], classes, key_mask)

    @torch.no_grad()
    def search_hyperparameters(
        self, samples: Sequence[Sample], classes: LabelSpace, key_mask: Tensor | None = None
    ) -> None:
        """Set `strength` and `sharpness` to the first grid point with the highest accuracy.

        Args:
            samples: The labeled images to classify.
            classes: The training classes.
            key_mask: 0 for the keys that a sample must not use, otherwise 1. Shape: (sample_count, shot_count).
        """
        scores = super().forward(ImageBatch(features=self.backbone.embed_images(get_views(samples))), classes)
        affinities = scores.image_features @ self.keys.T
        labels = self.labels.new_tensor([sample.label for sample in samples])
        strengths = _build_grid(self.options.most_strength, STRENGTH_STEP_COUNT, labels.device)
        sharpnesses = _build_grid(self.options.most_sharpness, SHARPNESS_STEP_COUNT, labels.device)
        correct_counts = []
        for sharpness in sharpnesses:
            cache_logits = self._compute_cache_logits(affinities, sharpness, key_mask)
            logits = scores.logits + strengths[:, None, None] * cache_logits
            correct_counts.append((logits.argmax(2) == labels).sum(1))
        sharpness_index, strength_index = divmod(int(torch.stack(correct_counts).argmax()), len(strengths))
        self.sharpness.copy_(sharpnesses[sharpness_index])
        self.strength.copy_(strengths[strength_index])

    def _compute_cache_logits(self, affinities: Tensor, sharpness: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """Sum key activations per class, from (image_count, shot_count) to (image_count, training_class_count).

        Each sum is rescaled to the mean shot count, so that classes with more shots have no advantage.
        """
        key_mask = torch.ones_like(affinities) if key_mask is None else key_mask
        terms = torch.stack([key_mask * (sharpness * (affinities - 1)).exp(), key_mask])
        sums, key_counts = terms.new_zeros(*terms.shape[:2], self.class_count).index_add(2, self.labels, terms)
        return sums / key_counts.clamp(min=1) * len(self.labels) / self.class_count

    def _sample_crops(self, view: View) -> list[View]:
        rng = random.Random(derive_seed(view.fingerprint))
        return [sample_random_crop(view, rng, CROP_AREA_RANGE) for _ in range(self.options.crops)] or [view]


def _build_grid(upper_bound: float, step_count: int, device: torch.device) -> Tensor:
    return torch.linspace(GRID_MINIMUM, upper_bound, step_count + 1, device=device)[:-1]
