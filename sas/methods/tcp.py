"""TCP (Yao et al., CVPR 2024): KgCoOp with class-specific tokens, computed from zero-shot features, in a text block."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone
from sas.backbones.edits import Edit
from sas.data.classes import LabelSpace
from sas.methods.kgcoop import KgCoOp
from sas.methods.utils import Template, is_pseudo_category, resolve_block_number

QUICK_GELU_SCALE = 1.702
BOTTLENECK_REDUCTION = 4


class Tcp(KgCoOp):
    class Options(KgCoOp.Options):
        context_text: str | None = None
        template: Template = "{}."  # the text that follows the context
        block: int | None = Field(None, ge=2)  # the class tokens enter this block; None selects 9 of 12

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Options) -> None:
        super().__init__(backbone, classes, options)
        # In the first block, the class tokens would overwrite the context before any layer has used it.
        self.block_number = resolve_block_number("block", options.block, 9, len(backbone.text.blocks), minimum=2)
        hidden_dimension = backbone.dimension // BOTTLENECK_REDUCTION
        self.reduce = nn.Linear(backbone.dimension, hidden_dimension)
        self.expand = nn.Linear(hidden_dimension, self.context.numel())

    def get_prompt_suffixes(self, classes: LabelSpace) -> list[str]:
        return [
            ("{}." if is_pseudo_category(class_info) else self.options.template).replace("{}", class_info.name)
            for class_info in classes
        ]

    def encode_classes(self, classes: LabelSpace) -> Tensor:
        hidden = self.reduce(normalize(self.embed_anchors(classes)))
        class_tokens = self.expand(hidden * (QUICK_GELU_SCALE * hidden).sigmoid()).unflatten(1, self.context.shape)
        edits = [Edit(self.block_number - 1, class_tokens)]
        return self.backbone.encode_texts(self.get_prompt_suffixes(classes), self.context, edits)
