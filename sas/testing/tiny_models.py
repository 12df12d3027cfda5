"""Tiny randomly initialized models, saved in each library's format so that the regular loaders open them."""

import json
import string
from pathlib import Path
from typing import Any

IMAGE_SIZE = 32
TOWER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION_CONFIG = {**TOWER_CONFIG, "hidden_size": 48, "image_size": IMAGE_SIZE, "patch_size": 8}


def build_clip_tokenizer() -> Any:
    """Build a CLIP tokenizer with one token per character."""
    from transformers import CLIPTokenizer

    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = [*characters, *(character + "</w>" for character in characters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [], model_max_length=77)


def build_clip_text_config(tokenizer: Any) -> dict[str, int]:
    special_token_ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    return {**TOWER_CONFIG, "vocab_size": len(tokenizer), **special_token_ids}


def save_clip(output_directory: Path) -> None:
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    tokenizer = build_clip_tokenizer()
    config = CLIPConfig(text_config=build_clip_text_config(tokenizer), vision_config=VISION_CONFIG, projection_dim=24)
    CLIPModel(config).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    CLIPImageProcessor(
        size={"shortest_edge": IMAGE_SIZE}, crop_size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    ).save_pretrained(output_directory)


def build_siglip_tokenizer(output_directory: Path) -> Any:
    """Train a character-level SentencePiece model in `output_directory`, and return its SigLIP tokenizer."""
    import sentencepiece
    from transformers import SiglipTokenizer

    sentences = [
        "a photo of a " + " ".join(string.ascii_lowercase + string.digits),
        string.ascii_lowercase + string.digits,
    ]
    with (output_directory / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=file,
            model_type="char",
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    return SiglipTokenizer(str(output_directory / "spiece.model"), model_input_names=["input_ids"])


def save_siglip(output_directory: Path) -> None:
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    tokenizer = build_siglip_tokenizer(output_directory)
    text_config = {
        **TOWER_CONFIG,
        "vocab_size": len(tokenizer),
        "projection_size": 48,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    model = SiglipModel(SiglipConfig(text_config=text_config, vision_config=VISION_CONFIG))
    model.logit_scale.data.fill_(2.5)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}).save_pretrained(output_directory)


def save_open_clip(
    output_directory: Path,
    vision_config: dict | None = None,
    text_config: dict | None = None,
    custom_text: bool = False,
    preprocess_config: dict | None = None,
) -> None:
    """Save an open_clip model. The `*_config` arguments are sections of `open_clip_config.json`."""
    import open_clip
    from safetensors.torch import save_file

    config = {
        "embed_dim": 24,
        "vision_cfg": vision_config
        or {"image_size": IMAGE_SIZE, "layers": 3, "width": 48, "head_width": 24, "patch_size": 8},
        "text_cfg": {"width": 32, "heads": 2, "layers": 3, **(text_config or {})},
    }
    model = (open_clip.CustomTextCLIP if custom_text else open_clip.CLIP)(**config)
    save_file(model.state_dict(), output_directory / "open_clip_model.safetensors")
    open_clip_config = {"model_cfg": {**config, "custom_text": custom_text}, "preprocess_cfg": preprocess_config or {}}
    (output_directory / "open_clip_config.json").write_text(json.dumps(open_clip_config))


def save_open_clip_resnet(output_directory: Path) -> None:
    save_open_clip(
        output_directory, vision_config={"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
    )


def save_open_clip_siglip(output_directory: Path) -> None:
    tokenizer = build_siglip_tokenizer(output_directory)
    tokenizer.save_pretrained(output_directory)
    text_config = {
        "context_length": 64,
        "vocab_size": len(tokenizer),
        "hf_tokenizer_name": "tiny",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
    }
    vision_config = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"}
    save_open_clip(
        output_directory, vision_config, text_config, custom_text=True, preprocess_config={"resize_mode": "squash"}
    )


def save_segmenter(output_directory: Path) -> None:
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    config = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2WithRegistersModel(Dinov2WithRegistersConfig(**config)).save_pretrained(output_directory)


BACKBONE_SAVERS = {
    "clip": save_clip,
    "open_clip": save_open_clip,
    "siglip": save_siglip,
    "open_clip_resnet": save_open_clip_resnet,
    "open_clip_siglip": save_open_clip_siglip,
}
