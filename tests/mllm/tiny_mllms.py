"""Tiny random vision-language models, each with its family's architecture, processor and image tokens.

To add a family to the conformance suite, add a builder to `MLLM_BUILDERS`. A builder returns (config, processor).
"""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

IMAGE_SIZE = {"height": 16, "width": 16}
TOWER_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CONFIG = TOWER_CONFIG | {"image_size": 16, "patch_size": 4}
# With the default of 0.02, attention is almost uniform, and wrong positions or masks would not change the outputs.
WEIGHT_STD = 0.3
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def build_tokenizer(**named_tokens):
    """Build a tokenizer with one token per character. Each keyword names an additional special token."""
    tokens = ["<pad>", "<bos>", "<eos>", "<unk>", *string.ascii_letters, *string.punctuation, " ", "\n"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        **{f"{kind}_token": f"<{kind}>" for kind in ("pad", "bos", "eos", "unk")},
        extra_special_tokens=named_tokens,
    )


def build_chat_template(image_placeholder, generation_suffix=""):
    return (
        "<bos>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        f"{{{{ '{image_placeholder}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}assistant:" + generation_suffix + "{% endif %}"
    )


def build_text_config(tokenizer, **overrides):
    token_ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    return TOWER_CONFIG | sizes | token_ids | overrides


def build_smolvlm():
    tokenizer = build_tokenizer(image_token="<image>")
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(
        image_processor, tokenizer, image_seq_len=4, chat_template=build_chat_template("<image>")
    )
    config = transformers.Idefics3Config(
        text_config=build_text_config(tokenizer, model_type="llama"),
        vision_config=VISION_CONFIG,
        image_token_id=tokenizer.image_token_id,
    )
    return config, processor


def build_qwen(config_class, processor_class, video_processor, text_overrides, vision_overrides):
    tokenizer = build_tokenizer(**QWEN_TOKENS)
    image_processor = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    processor = processor_class(
        image_processor, tokenizer, video_processor, chat_template=build_chat_template(QWEN_PLACEHOLDER)
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    vision_sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = config_class(
        text_config=build_text_config(tokenizer, rope_parameters=rope, **text_overrides),
        vision_config=vision_sizes | {"patch_size": 4} | vision_overrides,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()},
    )
    return config, processor


def build_qwen2_5_vl():
    return build_qwen(
        transformers.Qwen2_5_VLConfig,
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor(),
        text_overrides={},
        vision_overrides={"window_size": 16, "fullatt_block_indexes": [1]},
    )


def build_qwen3_vl():
    return build_qwen(
        transformers.Qwen3VLConfig,
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor(),
        text_overrides={},
        vision_overrides={"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    )


def build_qwen3_5():
    linear_attention = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    linear_attention |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    return build_qwen(
        transformers.Qwen3_5Config,
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor(),
        text_overrides={"layer_types": ["linear_attention", "full_attention"], **linear_attention},
        vision_overrides={"num_position_embeddings": 16},
    )


def build_gemma3():
    tokenizer = build_tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=IMAGE_SIZE), tokenizer, build_chat_template("<boi>"), image_seq_length=4
    )
    layer_types = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3Config(
        text_config=build_text_config(tokenizer, sliding_window=24, layer_types=layer_types, query_pre_attn_scalar=16),
        vision_config=VISION_CONFIG,
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )
    return config, processor


def build_gemma4():
    token_names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    tokenizer = build_tokenizer(**{f"{name}_token": f"<{name}>" for name in token_names})
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        build_chat_template("<image>"),
    )
    text_config = build_text_config(
        tokenizer,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=24,
        global_head_dim=16,
        vocab_size_per_layer_input=len(tokenizer),
        hidden_size_per_layer_input=8,
    )
    vision_sizes = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 32}
    config = transformers.Gemma4Config(
        text_config=text_config,
        vision_config=TOWER_CONFIG | vision_sizes | {"patch_size": 4, "pooling_kernel_size": 2},
        tie_word_embeddings=False,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )
    return config, processor


def build_internvl():
    tokenizer = build_tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=IMAGE_SIZE, max_patches=2),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=build_chat_template("<IMG_CONTEXT>"),
    )
    config = transformers.InternVLConfig(
        text_config=build_text_config(tokenizer, model_type="qwen2"),
        vision_config=VISION_CONFIG,
        image_token_id=tokenizer.context_image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def build_llava():
    tokenizer = build_tokenizer(image_token="<image>")
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=IMAGE_SIZE),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=build_chat_template("<image>"),
    )
    config = transformers.LlavaConfig(
        text_config=build_text_config(tokenizer, model_type="llama"),
        vision_config=VISION_CONFIG | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def build_lfm2_vl():
    tokenizer = build_tokenizer(image_token="<image>", image_start_token="<start>", image_end_token="<end>")
    image_processor = transformers.Lfm2VlImageProcessor(
        encoder_patch_size=4, tile_size=32, min_image_tokens=4, max_image_tokens=16
    )
    processor = transformers.Lfm2VlProcessor(image_processor, tokenizer, build_chat_template("<image>"))
    config = transformers.Lfm2VlConfig(
        text_config=build_text_config(tokenizer, layer_types=["conv", "full_attention"], block_multiple_of=8),
        vision_config=TOWER_CONFIG | {"patch_size": 4, "num_patches": 16, "vision_use_head": False},
        projector_hidden_size=32,
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


MLLM_BUILDERS = {
    "smolvlm": build_smolvlm,
    "qwen2_5_vl": build_qwen2_5_vl,
    "qwen3_vl": build_qwen3_vl,
    "qwen3_5": build_qwen3_5,
    "gemma3": build_gemma3,
    "gemma4": build_gemma4,
    "internvl": build_internvl,
    "llava": build_llava,
    "lfm2_vl": build_lfm2_vl,
}


def save_tiny_mllm(family, output_directory):
    config, processor = MLLM_BUILDERS[family]()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=WEIGHT_STD)
    # A trained model does not generate the special tokens of images, which a later forward pass would reject.
    model.generation_config.suppress_tokens = [
        token_id for token_id in processor.tokenizer.all_special_ids if token_id != processor.tokenizer.eos_token_id
    ]
    model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)
    return output_directory
