"""Trainable parameters (LoRA, layer norms) in a copy of a frozen backbone's towers."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Literal, Self

from torch import Tensor, nn

from sas.backbones.backbone import Backbone
from sas.backbones.image_tower import ImageTower

Tower = Literal["text", "image"]


class AdaptedTowers(nn.Module):
    """A copy of both towers that shares their frozen weights. Only the added weights are parameters and state.

    It has no `embed_*` methods: the embedding cache is keyed by the frozen model and must not store adapted features.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        towers = backbone.text, backbone.image
        shared_objects = [backbone.text.tokenizer, *backbone.text.parameters(), *backbone.image.parameters()]
        text, image = deepcopy(towers, memo={id(shared): shared for shared in shared_objects})
        self._adapted_backbone = replace(backbone, text=text, image=image, quantized_encoder=None)
        self._dropouts: list[nn.Module] = []
        self.weights = nn.ParameterDict()

    @property
    def image(self) -> ImageTower:
        return self._adapted_backbone.image

    def tune_image_norms(self) -> Self:
        """Make the weight and bias of both layer norms of each image block trainable."""
        for block in self._adapted_backbone.image.blocks:
            for norm in (child for child in block.children() if isinstance(child, nn.LayerNorm)):
                norm.weight = nn.Parameter(norm.weight.clone())
                norm.bias = nn.Parameter(norm.bias.clone())
        return self._register_trainable_weights("image")

    def add_lora(self, towers: Collection[Tower], rank: int, alpha: float, dropout: float) -> Self:
        """Add `alpha / sqrt(rank) * B A dropout(x)` to the query, key and value of each block of `towers`."""
        from peft import LoraConfig, inject_adapter_in_model

        for tower in towers:
            blocks = getattr(self._adapted_backbone, tower).blocks
            for block in blocks:
                if not hasattr(block, "self_attn"):
                    from sas.backbones.open_clip_models import UnfusedAttention

                    block.attn = UnfusedAttention(block)
            targets = ["q_proj", "k_proj", "v_proj"]
            config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, use_rslora=True, target_modules=targets)
            inject_adapter_in_model(config, blocks)
            self._dropouts += [module for name, module in blocks.named_modules() if "lora_dropout" in name]
            self._register_trainable_weights(tower)
        return self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of LoRA's dropout only. The text tower's `training` flag disables reuse of its features."""
        for module in (self._adapted_backbone.text, *self._dropouts):
            module.training = mode
        return super().train(mode)

    def encode_images(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (images, 3, size, size) to features (images, dimension)."""
        return self._adapted_backbone.encode_images(pixels)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Encode `texts` to features (texts, dimension)."""
        return self._adapted_backbone.encode_texts(texts)

    def _register_trainable_weights(self, tower: Tower) -> Self:
        for name, weight in getattr(self._adapted_backbone, tower).blocks.named_parameters(prefix=tower):
            if weight.requires_grad:
                weight.data = weight.data.float()  # peft copies the frozen layer's dtype, which may be bf16
                self.weights[name.replace(".default", "").replace(".", "_")] = weight
        return self
