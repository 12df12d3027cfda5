"""CLIP-Adapter (Gao et al., IJCV 2024): a residual bottleneck MLP on the image feature."""

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.methods.method import Method, Scores
from sas.settings import Settings


class ClipAdapter(Method):
    class Options(Settings):
        reduction: PositiveInt = 4  # feature dimension divided by hidden dimension
        ratio: float = Field(0.2, gt=0, le=1)  # interpolation weight of the adapter's output

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        hidden_dimension = max(1, backbone.dimension // options.reduction)
        self.adapter = nn.Sequential(
            nn.Linear(backbone.dimension, hidden_dimension, bias=False),
            nn.ReLU(),
            nn.Linear(hidden_dimension, backbone.dimension, bias=False),
            nn.ReLU(),
        )

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        frozen_features = self.backbone.frozen_features(images)
        image_features = frozen_features.lerp(self.adapter(frozen_features), self.options.ratio)
        return self.score(image_features, self.frozen_texts(classes.prompts), candidates)
