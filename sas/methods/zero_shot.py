"""Zero-shot classification with the frozen backbone (Radford et al., 2021)."""

from torch import Tensor
from torch.nn.functional import normalize

from sas.backbones.backbone import ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.method import Method, Scores
from sas.methods.utils import Template
from sas.settings import Settings


class ZeroShot(Method):
    class Options(Settings):
        templates: tuple[Template, ...] = ()  # a prompt ensemble that replaces the dataset's template

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        if self.options.templates:
            class_features = normalize(self.embed_prompt_ensemble(classes, self.options.templates), dim=-1).mean(0)
        else:
            class_features = self.frozen_texts(classes.prompts)
        return self.score(self.backbone.frozen_features(images), class_features, candidates)
