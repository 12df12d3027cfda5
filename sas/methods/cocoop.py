"""CoCoOp (Zhou et al., CVPR 2022): CoOp with an image-conditional offset on the context vectors."""

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.coop import CoOp
from sas.methods.method import Scores

MIN_HIDDEN_DIMENSION = 8  # with fewer units, all ReLUs may be inactive at initialization


class CoCoOp(CoOp):
    class Options(CoOp.Options):
        reduction: PositiveInt = 16  # feature dimension divided by hidden dimension

    texts_by_image = True

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        hidden_dimension = max(MIN_HIDDEN_DIMENSION, backbone.dimension // options.reduction)
        self.shift = nn.Sequential(
            nn.Linear(backbone.dimension, hidden_dimension), nn.ReLU(), nn.Linear(hidden_dimension, backbone.text.width)
        )

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        image_features = normalize(self.backbone.frozen_features(images))
        suffixes = self.get_prompt_suffixes(classes)
        contexts = self.context + self.shift(image_features)[:, None]  # (image_count, token_count, width)
        if candidates is None:
            class_features = self.backbone.encode_texts(suffixes, contexts[:, None])
        else:  # each (image, class) pair costs one text encoding, so encode the candidate pairs only
            contexts = contexts.repeat_interleave(candidates.shape[1], dim=0)
            class_features = self.backbone.encode_texts(suffixes, contexts, indices=candidates.flatten())
            class_features = class_features.unflatten(0, candidates.shape)
        return self.score(image_features, class_features, None)
