"""CLIP, MetaCLIP and SigLIP models from transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AttentionInterface, AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import Hardware
from sas.backbones.hub import ModelSource
from sas.backbones.image_tower import ImageTower
from sas.backbones.ops import compute_attention, compute_attention_per_head
from sas.backbones.preprocessing import Preprocessing
from sas.backbones.text_tower import TextTower
from sas.backbones.tokenizer import from_transformers
from sas.errors import SasError, format_truncated_list

ATTENTION_IMPLEMENTATION = "sas"
CLIP_MODEL_TYPES = ("clip", "metaclip_2")


def _attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **defaults: object
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface. `defaults` is unused: no dropout, and `mask` encodes causality."""
    return compute_attention_per_head(query, key, value, mask), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _attention_forward)


class TransformersImageTower(ImageTower):
    def __init__(self, vision: Any, projection: nn.Module | None) -> None:
        """Wrap `vision`. CLIP passes its class token's `projection`; SigLIP passes None and uses attention pooling."""
        super().__init__()
        self.embeddings = vision.embeddings
        self.first_norm = vision.pre_layrnorm if projection else nn.Identity()
        self.blocks = vision.encoder.layers
        self.final_norm = vision.post_layernorm
        self.head = projection or vision.head
        self.width = vision.config.hidden_size
        self.class_token_count = 1 if projection else 0

    def embed(self, pixels: Tensor) -> Tensor:
        return self.embeddings(pixels).contiguous()  # SigLIP's transposed layout would slow every block

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return block(states, None)

    def run_last_block(self, block: Any, states: Tensor, token_indices: Tensor) -> Tensor:
        return _run_last_block(block, states, token_indices)

    def pool(self, states: Tensor) -> Tensor:
        if self.class_token_count:
            return self.head(self.final_norm(states[:, 0]))
        return _pool_by_attention(self.head, self.final_norm(states))


def _run_last_block(block: Any, states: Tensor, token_indices: Tensor) -> Tensor:
    attention = block.self_attn
    normalized_states = block.layer_norm1(states)
    projected = (
        attention.q_proj(normalized_states.index_select(1, token_indices)),
        attention.k_proj(normalized_states),
        attention.v_proj(normalized_states),
    )
    states = states.index_select(1, token_indices) + attention.out_proj(
        compute_attention(*projected, attention.num_heads)
    )
    return states + block.mlp(block.layer_norm2(states))


def _pool_by_attention(head: Any, states: Tensor) -> Tensor:
    """Compute `head(states)` without its transposition, after which torch would copy a weight for every token."""
    attention = head.attention
    inputs = (head.probe.repeat(states.shape[0], 1, 1), states, states)
    queries, keys, values = map(
        linear, inputs, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
    )
    pooled = attention.out_proj(compute_attention(queries, keys, values, attention.num_heads))[:, 0]
    return pooled + head.mlp(head.layernorm(pooled))


def load_transformers(source: ModelSource, hardware: Hardware, attention: str = ATTENTION_IMPLEMENTATION) -> Backbone:
    """Load a CLIP or SigLIP model. `attention` is a transformers attention implementation."""
    options = {**source.arguments, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(source.location, **options)
    if config.model_type == "siglip2":
        raise SasError(
            f"{source.location} is a variable-resolution (NaFlex) SigLIP 2 model, which is not supported. "
            "Set backbone= to a fixed-resolution one, such as google/siglip2-base-patch16-224."
        )
    if config.model_type not in (*CLIP_MODEL_TYPES, "siglip"):
        raise SasError(f"{source.location} is a '{config.model_type}' model. Set backbone= to a CLIP or SigLIP model.")
    # By default, a model on a GPU fetches kernels from the hub when its mode is next switched.
    model, loading_info = AutoModel.from_pretrained(
        source.location,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,
        attn_implementation=attention,
        **options,
    )
    if loading_info["missing_keys"]:  # transformers would leave them random
        missing_keys = format_truncated_list(sorted(loading_info["missing_keys"]))
        raise SasError(f"{source.location} lacks the weights {missing_keys}. Save it again.")
    is_clip = config.model_type in CLIP_MODEL_TYPES
    text = model.text_model
    tokenizer = AutoTokenizer.from_pretrained(source.location, **options)
    expects_lowercase = not is_clip and tokenizer.init_kwargs.get("do_lower_case", True)
    projection = model.text_projection if is_clip else text.head
    return Backbone(
        name=source.pinned_name,
        revision=source.revision,
        text=TextTower(
            from_transformers(
                tokenizer, config.text_config.max_position_embeddings, expects_lowercase=expects_lowercase
            ),
            text.embeddings.token_embedding,
            text.embeddings.position_embedding.weight,
            text.encoder.layers,
            text.final_layer_norm,
            projection,
            causal=is_clip,
            mask_argument="attention_mask",
            run_last_block=_run_last_block,
        ),
        image=TransformersImageTower(model.vision_model, model.visual_projection if is_clip else None),
        preprocessing=_build_preprocessing(AutoImageProcessor.from_pretrained(source.location, **options), config),
        logit_scale=model.logit_scale.exp().item(),
        dimension=projection.out_features,
        hardware=hardware,
    )


def _build_preprocessing(processor: Any, config: Any) -> Preprocessing:
    return Preprocessing(
        size=config.vision_config.image_size,
        short_side=processor.size.get("shortest_edge"),
        resample=int(processor.resample),
        mean=tuple(processor.image_mean),
        deviation=tuple(processor.image_std),
    )
