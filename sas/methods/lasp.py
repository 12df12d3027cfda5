"""LASP (Bulat and Tzimiropoulos, CVPR 2023): CoOp with a text-to-text loss against fixed prompts."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from sas.backbones.adapting import AdaptedTowers
from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.coop import CoOp
from sas.methods.method import Scores
from sas.methods.templates import LASP_TEMPLATES

NOISE_PROBABILITY = 0.5  # per training step
NORM_LEARNING_RATE_MULTIPLIER = 0.1


class Lasp(CoOp):
    class Options(CoOp.Options):
        text_weight: NonNegativeFloat = 5.0
        noise: NonNegativeFloat = 0.05  # standard deviation of the noise on the fixed prompts' features
        tune_norms: bool = True  # train the image tower's layer norms
        unseen_names: bool = False  # include the test class names in the text loss, as published

    needs_pixels = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        if options.tune_norms:
            backbone.require_image_blocks("This method tunes the norms in", "set its option tune_norms to false")
        super().__init__(backbone, classes, options)
        self.bias = nn.Parameter(torch.zeros(backbone.dimension))
        self.norms = AdaptedTowers(backbone).tune_image_norms() if options.tune_norms else None
        self.needs_pixels = options.tune_norms

    def learning_rate_multipliers(self) -> dict[str, float]:
        return {"norms.": NORM_LEARNING_RATE_MULTIPLIER}

    def encode_images(self, images: ImageBatch) -> Tensor:
        """Compute image features with the tuned layer norms, if any. Shape: (image_count, dimension)."""
        return images.encode(self.norms.encode_images) if self.norms else self.backbone.frozen_features(images)

    def encode_texts(self, suffixes: list[str], truncate: bool = False) -> Tensor:
        """Compute text features with the learned context and bias. Shape: (text_count, dimension)."""
        return self.backbone.encode_texts(suffixes, self.context, truncate=truncate) + self.bias

    def compute_text_loss(self, classes: LabelSpace, class_features: Tensor) -> Tensor:
        """Compute the cross-entropy of classifying each fixed prompt with the learned `class_features`.

        The softmax runs over the learned features, as in the official code. The paper's runs over the fixed ones.
        """
        if self.options.unseen_names and self.unseen_classes:
            classes = LabelSpace((*classes, *self.unseen_classes))
            unseen_features = self.encode_texts(self.get_prompt_suffixes(self.unseen_classes))
            class_features = torch.cat([class_features, unseen_features])
        fixed_features = normalize(self.embed_prompt_ensemble(classes, LASP_TEMPLATES), dim=-1)
        if torch.rand(1) < NOISE_PROBABILITY:
            fixed_features = fixed_features + self.options.noise * torch.randn_like(fixed_features)
        # (template_count, fixed class_count, learned class_count)
        logits = self.backbone.logit_scale * fixed_features @ normalize(class_features).T
        return -self.options.text_weight * logits.log_softmax(2).diagonal(dim1=1, dim2=2).mean()

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        class_features = self.encode_texts(self.get_prompt_suffixes(classes))
        scores = self.score(self.encode_images(images), class_features, candidates)
        if not self.wants_losses(candidates):
            return scores
        return replace(scores, losses={"text": self.compute_text_loss(classes, class_features)})
