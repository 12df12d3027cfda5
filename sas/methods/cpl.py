"""CPL (Zhang et al., AAAI 2024): per-image concept prompts, refined with multi-level image features.

There is no official code. docs/methods.md lists the details that this reimplementation had to choose.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import ClassInfo, LabelSpace
from sas.data.dataset import Sample, get_views
from sas.methods.method import Method, Scores
from sas.methods.utils import build_padding_mask, expand_to_label_space, get_candidate_labels, is_pseudo_category
from sas.settings import Settings

# Limits of the in-memory cache of prompt features.
MAX_CACHED_IMAGE_COUNT = 1000
MAX_CACHED_TEXT_COUNT = 100_000
ATTENTION_HEAD_DIMENSION = 64
INITIAL_RESIDUAL_SCALE = 1e-4


class Cpl(Method):
    class Options(Settings):
        concept_count: PositiveInt = 10  # concepts per prompt

    needs_pixels = True
    needs_attributes = True
    texts_by_image = True
    keys: Tensor  # (key_count, dimension): features of the shots that are the best match of some concept
    key_of: Tensor  # (total_concept_count,): each concept's index into `keys`

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        backbone.require_image_blocks("CPL reads")
        super().__init__(backbone, classes, options)
        dimension = backbone.dimension
        self.concepts = list(dict.fromkeys(text for class_info in classes for text in class_info.attributes))
        self.register_buffer("keys", torch.empty(0, dimension))
        self.register_buffer("key_of", torch.empty(0, dtype=torch.long))
        self.levels = nn.Sequential(nn.LayerNorm(backbone.image.width), nn.Linear(backbone.image.width, dimension))
        head_count = dimension // ATTENTION_HEAD_DIMENSION if dimension % ATTENTION_HEAD_DIMENSION == 0 else 1
        self.projector = nn.TransformerDecoderLayer(dimension, head_count, dimension, dropout=0.0, batch_first=True)
        self.task_adapter = nn.Parameter(torch.zeros(dimension, len(classes)))
        self.projector_share = nn.Parameter(torch.tensor(INITIAL_RESIDUAL_SCALE))
        self.adapter_share = nn.Parameter(torch.tensor(INITIAL_RESIDUAL_SCALE))
        # Per-image prompts are too numerous for the disk cache, but they recur in every epoch.
        cache_size = min(MAX_CACHED_IMAGE_COUNT, MAX_CACHED_TEXT_COUNT // len(classes))
        self._encode_prompts = lru_cache(cache_size)(lambda prompts: backbone.encode_texts(prompts, truncate=True))

    def prepare(self, shots: Sequence[Sample], classes: LabelSpace) -> None:
        """Build the concept cache: the key of a concept is the feature of its most similar shot."""
        shot_features = normalize(self.backbone.embed_images(get_views(shots)))
        concept_prompts = [f"The photo is {concept}" for concept in self.concepts]
        concept_features = self.backbone.embed_texts(concept_prompts, truncate=True)
        shot_indices, self.key_of = (concept_features @ shot_features.T).argmax(1).unique(return_inverse=True)
        self.keys = shot_features[shot_indices]

    def find_concepts(self, image_features: Tensor) -> list[list[str]]:
        """Return each image's top `concept_count` concepts, in descending order of key similarity."""
        rankings = (image_features @ self.keys.T)[:, self.key_of].argsort(dim=1, descending=True, stable=True)
        top_indices = rankings[:, : self.options.concept_count].tolist()
        return [[self.concepts[index] for index in indices] for indices in top_indices]

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        block_indices = range(len(self.backbone.image.blocks))
        trace = self.backbone.trace_images(images.require_pixels(), output_blocks=block_indices)
        text_features = self._encode_concept_prompts(trace.features, classes, candidates)
        level_features = self.levels(torch.stack([states.float().mean(1) for states in trace.states.values()], dim=1))
        padding_mask = None if candidates is None else build_padding_mask(candidates)
        projected_features = self.projector(text_features, level_features, tgt_key_padding_mask=padding_mask)
        class_offsets = expand_to_label_space(self.task_adapter, classes).T
        if candidates is not None:
            class_offsets = class_offsets[candidates]
        class_features = text_features + self.projector_share * projected_features + self.adapter_share * class_offsets
        return self.score(trace.features, class_features, None)

    def _encode_concept_prompts(self, image_features: Tensor, classes: LabelSpace, candidates: Tensor | None) -> Tensor:
        """Return L2-normalized prompt features, shape (image_count, class_count or candidate_count, dimension)."""
        labels_by_image = get_candidate_labels(len(image_features), classes, candidates)
        prompts_by_image = [
            tuple(_format_prompt(classes[label], concepts) for label in labels)
            for labels, concepts in zip(labels_by_image, self.find_concepts(image_features), strict=True)
        ]
        return normalize(torch.stack([self._encode_prompts(prompts) for prompts in prompts_by_image]), dim=-1)


def _format_prompt(class_info: ClassInfo, concepts: list[str]) -> str:
    if is_pseudo_category(class_info) or not concepts:
        return class_info.prompt
    return f"{class_info.prompt.removesuffix('.')}, which is {', '.join(concepts)}."
