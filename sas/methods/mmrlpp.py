"""MMRL++ (Guo and Gu, 2025): shared tokens in the upper blocks of both towers, pooled as a second image feature."""

from dataclasses import dataclass

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sas.backbones.backbone import Backbone, ImageBatch
from sas.backbones.edits import Edit
from sas.data.classes import LabelSpace
from sas.methods.method import Method, Scores
from sas.methods.utils import compute_cosine_distance, init_prompt_tokens, is_pseudo_category, resolve_block_number
from sas.settings import Settings


@dataclass(frozen=True, kw_only=True)
class BranchScores(Scores):
    """Scores with the logits of each branch, which have separate classification losses."""

    main_logits: Tensor  # from the image tower's pooled feature
    token_logits: Tensor  # from the inserted tokens


class MmrlPlusPlus(Method):
    class Options(Settings):
        tokens: PositiveInt = 5
        token_width: PositiveInt = 512
        first_block: int | None = Field(None, ge=2)  # None selects 6 of 12
        aligner_rank: PositiveInt = 4
        projection_rank: PositiveInt = 64
        main_share: float = Field(0.7, ge=0, lt=1)  # alpha: weight of the main branch in the loss and the logits
        fresh_share: float = Field(0.9, gt=0, le=1)  # beta: weight of a block's new tokens against the incoming ones
        anchor_weight: NonNegativeFloat = 0.2  # lambda: weight of the distance to the zero-shot features

    needs_pixels = True
    reads_frozen_features = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        backbone.require_image_blocks("MMRL++ inserts tokens into")
        super().__init__(backbone, classes, options)
        self.tokens = init_prompt_tokens(options.tokens, options.token_width)
        self.to_text = Aligner(backbone.text.width, len(backbone.text.blocks), options)
        self.to_image = Aligner(backbone.image.width, len(backbone.image.blocks), options)
        self.frozen_block_count = self.to_image.first_block_index
        self.projection_down = _init_low_rank_factor(backbone.image.width, options.projection_rank)
        self.projection_up = nn.Parameter(torch.zeros(options.projection_rank, backbone.dimension))

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        backbone = self.backbone
        class_features = backbone.encode_texts(classes.prompts, edits=self.to_text(self.tokens))
        image_edits = self.to_image(self.tokens)
        trace = backbone.trace_images(images.require_pixels(), image_edits, frozen_states=images.frozen_states)
        low_rank_update = backbone.image.final_norm(trace.prompts) @ self.projection_down @ self.projection_up
        token_features = (backbone.pool_tokens(trace.prompts[:, :, None]) + low_rank_update).mean(1)
        main_scores = self.score(trace.features, class_features, candidates)
        token_logits = self.score(token_features, class_features, candidates).logits
        logits = main_scores.logits
        # The token branch is specific to the training task, so unseen classes and other datasets do not use it.
        has_unseen_class = any(info.trained_index is None and not is_pseudo_category(info) for info in classes)
        if classes.source_domain and not has_unseen_class:
            logits = token_logits.lerp(logits, self.options.main_share)
        losses = {}
        if self.wants_losses(candidates):
            image_distance = compute_cosine_distance(trace.features, backbone.frozen_features(images))
            text_distance = compute_cosine_distance(class_features, self.frozen_texts(classes.prompts))
            losses["anchor"] = self.options.anchor_weight * (image_distance + text_distance)
        return BranchScores(
            logits, main_scores.image_features, losses, main_logits=main_scores.logits, token_logits=token_logits
        )

    def classification_loss(self, scores: Scores, labels: Tensor) -> Tensor:
        assert isinstance(scores, BranchScores)
        token_loss = cross_entropy(scores.token_logits, labels)
        return token_loss.lerp(cross_entropy(scores.main_logits, labels), self.options.main_share)


class Aligner(nn.Module):
    """Projects the tokens into a tower's upper blocks with a shared matrix, and a low-rank term and bias per block."""

    def __init__(self, width: int, block_count: int, options: MmrlPlusPlus.Options) -> None:
        super().__init__()
        self.first_block_index = resolve_block_number("first_block", options.first_block, 6, block_count, minimum=2) - 1
        self.incoming_weight = 1 - options.fresh_share
        edited_block_count = block_count - self.first_block_index
        initial_layer = nn.Linear(options.token_width, width)
        self.shared = initial_layer.weight
        self.biases = nn.Parameter(initial_layer.bias.detach().repeat(edited_block_count, 1))
        self.up = _init_low_rank_factor(edited_block_count, width, options.aligner_rank)
        self.down = nn.Parameter(torch.zeros(edited_block_count, options.aligner_rank, options.token_width))

    def forward(self, tokens: Tensor) -> list[Edit]:
        """Build one edit per upper block from `tokens`, shape (token_count, token_width)."""
        first_tokens, *later_tokens = tokens @ self.shared.T + tokens @ self.down.mT @ self.up.mT + self.biases[:, None]
        later_edits = [
            Edit(block_index, block_tokens, keep=self.incoming_weight)
            for block_index, block_tokens in enumerate(later_tokens, self.first_block_index + 1)
        ]
        return [Edit(self.first_block_index, first_tokens, insert=True), *later_edits]


def _init_low_rank_factor(*shape: int) -> nn.Parameter:
    """Create a parameter with the default initialization of `nn.Linear`, where the last dimension is the fan-in."""
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
