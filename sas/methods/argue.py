"""ArGue-N (Tian et al., CVPR 2024): LASP with attribute prompts, and entropy maximization over background prompts."""

from collections.abc import Sequence
from functools import partial

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.methods.attribute_selection import AttributeSelector, AttributeTemplate
from sas.methods.lasp import Lasp
from sas.methods.method import Scores
from sas.methods.utils import Template, format_prompts, gather_candidate_logits


class ArGue(Lasp):
    class Options(Lasp.Options):
        attribute_count: PositiveInt = 3
        attribute_template: AttributeTemplate = "{name} which has {attribute}."
        negative_template: Template = "a background of {}."
        negative_weight: NonNegativeFloat = 3.0  # 0 disables negative prompting

    needs_attributes = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        self.choice = AttributeSelector(backbone, classes, options.attribute_count, options.attribute_template)

    def prepare(self, shots: Sequence[Sample], classes: LabelSpace) -> None:
        self.choice.prepare(shots)

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        image_features = normalize(self.encode_images(images))
        attribute_features, weights = self.choice.encode_prompts(classes, partial(self.encode_texts, truncate=True))
        # ArGue averages logits over attributes, so the mean feature is not normalized again.
        logits = self.backbone.logit_scale * image_features @ (weights[..., None] * attribute_features).sum(1).T
        losses = {}
        if self.wants_losses(candidates):
            losses["text"] = self.compute_text_loss(classes, self.encode_texts(self.get_prompt_suffixes(classes)))
            if self.options.negative_weight:
                losses["negative"] = self._compute_negative_prompt_loss(image_features, classes)
        return Scores(gather_candidate_logits(logits, candidates), image_features, losses)

    def _compute_negative_prompt_loss(self, image_features: Tensor, classes: LabelSpace) -> Tensor:
        """Compute the negative entropy over background prompts, divided by the class count as in the official code."""
        negative_features = self.encode_texts(format_prompts(classes, self.options.negative_template))
        log_posterior = self.score(image_features, negative_features, None).logits.log_softmax(1)
        return self.options.negative_weight * (log_posterior.exp() * log_posterior).mean()
