"""MAP (Liu et al., 2024): attribute tokens in the image tower, matched to attribute prompts by optimal transport.

There is no official code. docs/methods.md lists the details that this reimplementation had to choose.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize, scaled_dot_product_attention

from sas.backbones.backbone import Backbone, ImageBatch
from sas.backbones.edits import Edit
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.methods.attribute_selection import AttributeSelector, AttributeTemplate
from sas.methods.coop import CoOp
from sas.methods.method import Scores
from sas.methods.utils import gather_candidate_logits, init_prompt_tokens, resolve_block_number

# The optimal transport settings of PLOT (Chen et al., ICLR 2023).
SINKHORN_REGULARIZATION = 0.1
SINKHORN_ITERATION_COUNT = 100


class Map(CoOp):
    class Options(CoOp.Options):
        attribute_count: PositiveInt = 4
        attribute_template: AttributeTemplate = "{name} which has {attribute}."
        image_tokens: PositiveInt = 4
        block: int | None = Field(None, ge=2)  # cross-attention precedes this block; None selects 8 of 12
        likely_classes: PositiveInt = 10  # the tokens attend to the attributes of the top-k classes
        attribute_weight: PositiveFloat = 1.0  # relative to the global prediction

    needs_pixels = True
    needs_attributes = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        backbone.require_image_blocks("MAP inserts prompts into")
        super().__init__(backbone, classes, options)
        width = backbone.image.width
        self.block_number = resolve_block_number("block", options.block, 8, len(backbone.image.blocks), minimum=2)
        self.choice = AttributeSelector(backbone, classes, options.attribute_count, options.attribute_template)
        self.tokens = init_prompt_tokens(options.image_tokens, width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(backbone.dimension, width, bias=False)
        self.value = nn.Linear(backbone.dimension, width, bias=False)

    def prepare(self, shots: Sequence[Sample], classes: LabelSpace) -> None:
        self.choice.prepare(shots)

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        pixels = images.require_pixels()
        encode_texts = partial(self.backbone.encode_texts, context=self.context, truncate=True)
        attribute_features, attribute_weights = self.choice.encode_prompts(classes, encode_texts)
        class_features = normalize(attribute_features.sum(1))
        candidate_mask = pixels.new_ones(pixels.shape[0], len(classes), dtype=torch.bool)
        if candidates is not None:
            candidate_mask = (~candidate_mask).scatter(1, candidates, True)

        def attend_to_attributes(states: Tensor) -> Tensor:
            """Update the inserted tokens by cross-attention to the attributes of each image's top-k classes."""
            token_count = len(self.tokens)
            class_scores = self.backbone.pool_tokens(states[:, :-token_count].detach()) @ class_features.T
            top_count = min(self.options.likely_classes, len(classes))
            top_labels = class_scores.masked_fill(~candidate_mask, -math.inf).topk(top_count).indices
            attention_mask = candidate_mask.gather(1, top_labels)[..., None] & (attribute_weights[top_labels] > 0)
            tokens = states[:, -token_count:]
            memory = attribute_features[top_labels].flatten(1, 2)
            return tokens + scaled_dot_product_attention(
                self.query(tokens), self.key(memory), self.value(memory), attention_mask.flatten(1)[:, None]
            )

        edits = [Edit(0, self.tokens, insert=True), Edit(self.block_number - 1, attend_to_attributes)]
        trace = self.backbone.trace_images(pixels, edits)
        token_features = normalize(self.backbone.pool_tokens(trace.prompts[:, :, None]), dim=-1)
        similarities = torch.einsum("itd,cad->icta", token_features, attribute_features)
        transport_plans = compute_transport_plans(similarities, attribute_weights)
        attribute_logits = self.backbone.logit_scale * (transport_plans * similarities).sum((2, 3))
        global_scores = self.score(trace.features, class_features, None)
        logits = torch.stack([global_scores.logits, attribute_logits])
        log_posteriors = logits - logits.masked_fill(~candidate_mask, -math.inf).logsumexp(2, keepdim=True)
        # With the log of the summed posteriors as logits, cross-entropy equals the paper's loss plus a constant.
        combined_logits = log_posteriors[0].logaddexp(log_posteriors[1] + math.log(self.options.attribute_weight))
        return Scores(gather_candidate_logits(combined_logits, candidates), global_scores.image_features)


@torch.no_grad()
def compute_transport_plans(similarities: Tensor, attribute_weights: Tensor) -> Tensor:
    """Solve entropic optimal transport from uniformly weighted tokens to attributes with Sinkhorn's algorithm.

    Args:
        similarities: Cosine similarities, shape (image_count, class_count, token_count, attribute_count).
        attribute_weights: The target marginals, shape (class_count, attribute_count).

    Returns:
        Transport plans with the shape of `similarities`.
    """
    plans = ((similarities - 1) / SINKHORN_REGULARIZATION).exp()
    for _ in range(SINKHORN_ITERATION_COUNT):
        plans = normalize(normalize(plans, p=1, dim=3), p=1, dim=2) * attribute_weights[:, None]
    return plans
