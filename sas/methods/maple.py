"""MaPLe (Khattak et al., CVPR 2023): deep text prompts, and image prompts that are linear projections of them."""

from copy import deepcopy
from functools import partial

from pydantic import PositiveInt
from torch import Tensor, nn

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.coop import CoOp
from sas.methods.method import Scores
from sas.methods.utils import build_image_edits, build_text_edits, init_prompt_tokens, resolve_block_number


class MaPLe(CoOp):
    class Options(CoOp.Options):
        context_text: str | None = "a photo"
        context_length: PositiveInt = 2
        frozen_text: str = "of a"  # fixed text between the context and the class name
        depth: PositiveInt | None = None  # number of prompted blocks; None selects 9 of 12

    needs_pixels = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        backbone.require_image_blocks("MaPLe inserts prompts into")
        super().__init__(backbone, classes, options)
        block_count = min(len(backbone.text.blocks), len(backbone.image.blocks))
        depth = resolve_block_number("depth", options.depth, 9, block_count)
        self.deep_prompts = nn.ParameterList(init_prompt_tokens(*self.context.shape) for _ in range(depth - 1))
        context_coupling = nn.Linear(backbone.text.width, backbone.image.width)
        # The official code initializes all deep couplings with the same weights.
        deep_coupling = nn.Linear(backbone.text.width, backbone.image.width)
        self.couplings = nn.ModuleList([context_coupling, *(deepcopy(deep_coupling) for _ in self.deep_prompts)])

    def get_prompt_suffixes(self, classes: LabelSpace) -> list[str]:
        return [f"{self.options.frozen_text} {name}." for name in classes.names]

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        text_edits = build_text_edits(self.deep_prompts)
        class_features = self.backbone.encode_texts(self.get_prompt_suffixes(classes), self.context, text_edits)
        text_prompts = [self.context, *self.deep_prompts]
        image_prompts = [coupling(prompt) for coupling, prompt in zip(self.couplings, text_prompts, strict=True)]
        image_features = images.encode(partial(self.backbone.encode_images, edits=build_image_edits(image_prompts)))
        return self.score(image_features, class_features, candidates)
