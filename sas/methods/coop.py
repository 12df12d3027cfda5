"""CoOp (Zhou et al., IJCV 2022): learned context vectors that precede every class name."""

from pydantic import PositiveInt
from torch import Tensor, nn

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.errors import SasError
from sas.methods.method import Method, Scores
from sas.methods.utils import init_prompt_tokens
from sas.settings import Settings


class CoOp(Method):
    class Options(Settings):
        context_text: str | None = "a photo of a"  # initializes the context; None selects random initialization
        context_length: PositiveInt = 4  # token count for random initialization

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        if options.context_text:
            self.context = nn.Parameter(backbone.get_token_embeddings(options.context_text))
        else:
            self.context = init_prompt_tokens(options.context_length, backbone.text.width)
        if not len(self.context):
            raise SasError(
                f"options.context_text='{options.context_text}' has no tokens. Set it to at least one word, or to null."
            )

    def get_prompt_suffixes(self, classes: LabelSpace) -> list[str]:
        """Return the text that follows the context vectors, for each class."""
        return [f"{name}." for name in classes.names]

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        class_features = self.backbone.encode_texts(self.get_prompt_suffixes(classes), self.context)
        return self.score(self.backbone.frozen_features(images), class_features, candidates)
