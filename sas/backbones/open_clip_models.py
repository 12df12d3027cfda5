"""Models from open_clip."""

from typing import Any

import open_clip
import torch
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from PIL import Image
from torch import Tensor, nn

from sas.backbones.backbone import Backbone, hash_tensor
from sas.backbones.hardware import Hardware
from sas.backbones.hub import OPEN_CLIP_PREFIX, use_cache_if_hub_is_unresponsive
from sas.backbones.image_tower import ImageTower, OpaqueImageTower
from sas.backbones.ops import compute_attention
from sas.backbones.preprocessing import Preprocessing
from sas.backbones.text_tower import TextTower
from sas.backbones.tokenizer import Tokenizer, from_transformers
from sas.errors import SasError, format_suggestion
from sas.utils.files import hash_json


class OpenClipImageTower(ImageTower):
    class_token_count = 1

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.patches = visual.conv1
        self.class_embedding = visual.class_embedding
        self.positions = visual.positional_embedding
        self.first_norm = visual.ln_pre
        self.blocks = visual.transformer.resblocks
        self.final_norm = visual.ln_post
        self.head = _to_module(visual.proj)
        self.width = len(visual.class_embedding)

    def embed(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels).flatten(2).transpose(1, 2)
        return torch.cat([self.class_embedding.expand(pixels.shape[0], 1, -1), patches], dim=1) + self.positions

    def run_last_block(self, block: Any, states: Tensor, token_indices: Tensor) -> Tensor:
        return _run_last_block(block, states, token_indices)

    def pool(self, states: Tensor) -> Tensor:
        return self.head(self.final_norm(states[:, 0]))


class UnfusedAttention(nn.Module):
    """A block's self-attention with separate query, key and value layers that are views of the fused weight."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        if type(block) is not ResidualAttentionBlock:
            raise SasError("This backbone's attention is unlike CLIP's, so sas cannot add LoRA to it. Choose another.")
        fused = block.attn
        projections = zip(fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True)
        self.q_proj, self.k_proj, self.v_proj = (_build_frozen_linear(weight, bias) for weight, bias in projections)
        self.out_proj = fused.out_proj
        self.head_count = fused.num_heads

    def forward(self, states: Tensor, k_x: Tensor, v_x: Tensor, attn_mask: Tensor | None) -> Tensor:
        """Compute attention. The parameter names are the keywords that open_clip's block passes."""
        return self.out_proj(
            compute_attention(self.q_proj(states), self.k_proj(k_x), self.v_proj(v_x), self.head_count, attn_mask)
        )


def load_open_clip_by_tag(architecture: str, tag: str, hardware: Hardware) -> Backbone:
    """Load one of open_clip's architectures with its pretrained weights `tag`."""
    if architecture not in open_clip.list_models():
        raise SasError(
            f"open_clip has no model '{architecture}'. {format_suggestion(architecture, open_clip.list_models())}"
        )
    pretrained_config = open_clip.get_pretrained_cfg(architecture, tag)
    if not pretrained_config:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise SasError(
            f"Name the weights of {architecture} too, as in backbone={OPEN_CLIP_PREFIX}{architecture}/TAG. "
            f"Expected one of its tags ({tags}); got '{tag}'."
        )
    repository = pretrained_config.get("hf_hub", "").rpartition("/")[0]  # the value is "OWNER/NAME/[FILE]"
    # open_clip only warns if the architecture's activation is not the one that the weights were trained with.
    options = {"pretrained": tag, "force_quick_gelu": pretrained_config.get("quick_gelu", False)}
    with use_cache_if_hub_is_unresponsive(repository):
        return load_open_clip(f"{OPEN_CLIP_PREFIX}{architecture}/{tag}", architecture, hardware, **options)


def load_open_clip(name: str, model_name: str, hardware: Hardware, **options: Any) -> Backbone:
    """Load the backbone `name`. `model_name` and `options` are arguments of `open_clip.create_model`."""
    model = open_clip.create_model(model_name, require_pretrained=True, **options)
    visual = model.visual
    preprocess_config = visual.preprocess_cfg
    size = preprocess_config["size"] if isinstance(preprocess_config["size"], int) else preprocess_config["size"][0]
    if preprocess_config["resize_mode"] not in ("shortest", "squash"):
        raise SasError(f"{name} pads its images, which sas cannot do. Choose another backbone.")
    is_clip_vit = isinstance(visual, VisionTransformer) and visual.pool_type == "tok" and visual.attn_pool is None
    text = _build_text_tower(name, getattr(model, "text", model), open_clip.get_tokenizer(model_name))
    weight_hashes = {key: hash_tensor(value) for key, value in model.state_dict().items()}
    head_counts = [module.num_heads for module in model.modules() if hasattr(module, "num_heads")]
    activations = [type(module).__name__ for module in model.modules() if "GELU" in type(module).__name__]
    return Backbone(
        name=name,
        revision=hash_json(weight_hashes, head_counts, activations),
        text=text,
        image=OpenClipImageTower(visual) if is_clip_vit else OpaqueImageTower(visual),
        preprocessing=Preprocessing(
            size=size,
            short_side=size if preprocess_config["resize_mode"] == "shortest" else None,
            resample=Image.Resampling[
                "BILINEAR" if preprocess_config["interpolation"] == "bilinear" else "BICUBIC"
            ].value,
            mean=tuple(preprocess_config["mean"]),
            deviation=tuple(preprocess_config["std"]),
            round_margin=True,
        ),
        logit_scale=model.logit_scale.exp().item(),
        dimension=getattr(text.projection, "out_features", text.width),
        hardware=hardware,
    )


def _build_text_tower(name: str, text: Any, tokenizer: Any) -> TextTower:
    pooling = getattr(text, "text_pool_type", None) or getattr(text, "pool_type", None)
    causal = getattr(text, "attn_mask", None) is not None
    if (
        not isinstance(text, open_clip.CLIP | TextTransformer)
        or not isinstance(tokenizer, SimpleTokenizer | HFTokenizer)
        or pooling not in (("argmax", "eos") if causal else ("last",))
        or getattr(text, "cls_emb", None) is not None
        or getattr(text, "use_pad_mask", False)
        or getattr(tokenizer, "strip_sep_token", False)
        or getattr(tokenizer, "tokenizer_mode", None)
    ):
        raise SasError(f"{name} has a text tower unlike CLIP's and SigLIP's, which sas cannot prompt. Choose another.")
    if isinstance(tokenizer, HFTokenizer):
        wrapped_tokenizer = from_transformers(tokenizer.tokenizer, text.context_length, tokenizer.clean_fn)
    else:
        wrapped_tokenizer = Tokenizer(
            encode_normalized=tokenizer.encode,
            start_ids=(tokenizer.sot_token_id,),
            end_ids=(tokenizer.eot_token_id,),
            padding_id=0,
            context_length=text.context_length,
        )
    return TextTower(
        wrapped_tokenizer,
        text.token_embedding,
        text.positional_embedding,
        text.transformer.resblocks,
        text.ln_final,
        _to_module(text.text_projection),
        causal,
        mask_argument="attn_mask",
        run_last_block=_run_last_block,
    )


def _run_last_block(block: Any, states: Tensor, token_indices: Tensor) -> Tensor:
    if type(block) is not ResidualAttentionBlock:
        return block(states).index_select(1, token_indices)
    normalized_states = block.ln_1(states)
    states = states.index_select(1, token_indices) + block.ls_1(
        block.attention(normalized_states.index_select(1, token_indices), normalized_states, normalized_states)
    )
    return states + block.ls_2(block.mlp(block.ln_2(states)))


def _to_module(projection: Tensor | nn.Module | None) -> nn.Module:
    if not isinstance(projection, Tensor):
        return projection or nn.Identity()
    return _build_frozen_linear(projection.detach().T.contiguous())


def _build_frozen_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear
