"""KgCoOp (Yao et al., CVPR 2023): CoOp with class features regularized toward the zero-shot features."""

from dataclasses import replace

from pydantic import NonNegativeFloat
from torch import Tensor

from sas.backbones.backbone import ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.coop import CoOp
from sas.methods.method import Scores
from sas.methods.utils import Template, compute_cosine_distance, format_prompts


class KgCoOp(CoOp):
    class Options(CoOp.Options):
        anchor_weight: NonNegativeFloat = 8.0
        anchor_template: Template | None = None  # None selects the dataset's template

    def embed_anchors(self, classes: LabelSpace) -> Tensor:
        """Return the zero-shot class features, shape (class_count, dimension)."""
        return self.frozen_texts(format_prompts(classes, self.options.anchor_template))

    def encode_classes(self, classes: LabelSpace) -> Tensor:
        """Compute the learned class features, shape (class_count, dimension)."""
        return self.backbone.encode_texts(self.get_prompt_suffixes(classes), self.context)

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        class_features = self.encode_classes(classes)
        scores = self.score(self.backbone.frozen_features(images), class_features, candidates)
        if not self.wants_losses(candidates):
            return scores
        distance = compute_cosine_distance(class_features, self.embed_anchors(classes))
        return replace(scores, losses={"anchor": self.options.anchor_weight * distance})
