"""CLIP-LoRA (Zanella and Ben Ayed, CVPR Workshops 2024): low-rank updates of every query, key and value projection."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from sas.backbones.adapting import AdaptedTowers, Tower
from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.method import Method, Scores
from sas.methods.utils import Template, format_prompts
from sas.settings import Settings


class ClipLora(Method):
    class Options(Settings):
        towers: Literal["both", "text", "image"] = "both"
        rank: PositiveInt = 2
        alpha: PositiveFloat = 1.0  # the update is scaled by alpha / sqrt(rank)
        dropout: float = Field(0.25, ge=0, lt=1)
        template: Template | None = None  # None selects the dataset's template

    needs_pixels = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        towers: list[Tower] = ["text", "image"] if options.towers == "both" else [options.towers]
        self.needs_pixels = "image" in towers
        if self.needs_pixels:
            backbone.require_image_blocks("CLIP-LoRA adapts", "set its option towers to text")
        self.lora = AdaptedTowers(backbone).add_lora(towers, options.rank, options.alpha, options.dropout)

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        if self.needs_pixels:
            image_features = images.encode(self.lora.encode_images)
        else:
            image_features = self.backbone.frozen_features(images)
        encode_texts = self.frozen_texts if self.options.towers == "image" else self.lora.encode_texts
        return self.score(image_features, encode_texts(format_prompts(classes, self.options.template)), candidates)
