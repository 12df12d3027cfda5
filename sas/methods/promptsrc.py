"""PromptSRC (Khattak et al., ICCV 2023): deep prompts in both towers, with self-regularization and weight averaging."""

from dataclasses import replace
from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import kl_div, l1_loss, normalize
from torch.nn.utils import parameters_to_vector

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.coop import CoOp
from sas.methods.method import Scores
from sas.methods.templates import PROMPTSRC_TEMPLATES
from sas.methods.utils import build_image_edits, build_text_edits, init_prompt_tokens, resolve_block_number


class PromptSRC(CoOp):
    class Options(CoOp.Options):
        image_tokens: PositiveInt = 4
        depth: PositiveInt | None = None  # number of prompted blocks; None selects 9 of 12
        text_weight: NonNegativeFloat = 25.0
        image_weight: NonNegativeFloat = 10.0
        # Mean and standard deviation of the Gaussian weights over epochs, as fractions of the epoch count.
        average_centre: float = Field(0.75, ge=0, le=1)
        average_spread: PositiveFloat = 0.05

    needs_pixels = True
    reads_frozen_features = True
    average: Tensor  # running weighted sum of the flattened parameters

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        backbone.require_image_blocks("PromptSRC inserts prompts into")
        super().__init__(backbone, classes, options)
        block_count = min(len(backbone.text.blocks), len(backbone.image.blocks))
        depth = resolve_block_number("depth", options.depth, 9, block_count)
        self.deep_prompts = nn.ParameterList(init_prompt_tokens(*self.context.shape) for _ in range(depth - 1))
        self.image_prompts = init_prompt_tokens(depth, options.image_tokens, backbone.image.width)
        self.register_buffer("average", torch.zeros(sum(prompt.numel() for prompt in self.parameters())))

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        text_edits = build_text_edits(self.deep_prompts)
        class_features = self.backbone.encode_texts(self.get_prompt_suffixes(classes), self.context, text_edits)
        image_edits = build_image_edits(self.image_prompts)
        image_features = images.encode(partial(self.backbone.encode_images, edits=image_edits))
        scores = self.score(image_features, class_features, candidates)
        if not self.wants_losses(candidates):
            return scores
        anchors = normalize(self.embed_prompt_ensemble(classes, PROMPTSRC_TEMPLATES).mean(0))
        frozen_scores = self.score(self.backbone.frozen_features(images), anchors, None)
        divergences = kl_div(
            scores.logits.log_softmax(1), frozen_scores.logits.log_softmax(1), reduction="none", log_target=True
        )
        losses = {
            "text_anchor": self.options.text_weight * l1_loss(normalize(class_features), anchors),
            "image_anchor": self.options.image_weight * l1_loss(scores.image_features, frozen_scores.image_features),
            "distillation": divergences.mean(),  # the official code also averages over classes
        }
        return replace(scores, losses=losses)

    @torch.no_grad()
    def end_epoch(self, epoch: int, epochs: int) -> None:
        """Add the prompts to the Gaussian-weighted average, which replaces them after the last epoch."""
        z_scores = (torch.arange(1, epochs + 1) / epochs - self.options.average_centre) / self.options.average_spread
        epoch_weights = (-(z_scores**2) / 2).softmax(0)
        self.average += epoch_weights[epoch] * parameters_to_vector(self.parameters())
        if epoch + 1 == epochs:
            prompts = list(self.parameters())
            averaged_prompts = self.average.split([prompt.numel() for prompt in prompts])
            for prompt, averaged_prompt in zip(prompts, averaged_prompts, strict=True):
                prompt.copy_(averaged_prompt.view_as(prompt))
            self.average.zero_()
