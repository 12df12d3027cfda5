"""One tiny random model per supported family and library, configured like the published checkpoints."""

import json
import string

import torch
from transformers import GemmaTokenizer, XLMRobertaTokenizer

from sas.testing import tiny_models
from sas.testing.tiny_models import IMAGE_SIZE, TOWER_CONFIG, VISION_CONFIG, save_open_clip

CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "▁"
TIMM_SIZE = {"img_size": IMAGE_SIZE, "embed_dim": 32, "depth": 1, "num_heads": 2}


def build_gemma_tokenizer():
    """Build SigLIP 2's tokenizer: it is cased, and adds no space before the first word."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", *CHARACTERS])}
    options = {"add_bos_token": False, "add_eos_token": True, "do_lower_case": True, "padding_side": "right"}
    return GemmaTokenizer(vocabulary, [], **options)


def build_xlm_tokenizer():
    """Build MetaCLIP 2's tokenizer, whose end token does not have the highest id."""
    return XLMRobertaTokenizer([(token, -1.0) for token in ["<s>", "<pad>", "</s>", "<unk>", *CHARACTERS, "<mask>"]])


def save_siglip2(directory):
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    tokenizer = build_gemma_tokenizer()
    text_config = {**TOWER_CONFIG, "vocab_size": len(tokenizer), "projection_size": 48}
    text_config |= {"bos_token_id": 2, "eos_token_id": 1}
    SiglipModel(SiglipConfig(text_config=text_config, vision_config=VISION_CONFIG)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}, resample=2).save_pretrained(directory)


def save_metaclip2(directory):
    from transformers import CLIPImageProcessor, MetaClip2Config, MetaClip2Model

    tokenizer = build_xlm_tokenizer()
    text_config = tiny_models.build_clip_text_config(tokenizer)
    config = MetaClip2Config(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=24)
    MetaClip2Model(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    CLIPImageProcessor(size=size, crop_size=size).save_pretrained(directory)


def save_open_clip_quick_gelu(directory):
    save_open_clip(directory)
    config_path = directory / "open_clip_config.json"
    config = json.loads(config_path.read_text())
    config["model_cfg"]["quick_gelu"] = True
    config_path.write_text(json.dumps(config))


def save_open_clip_metaclip2(directory):
    tokenizer = build_xlm_tokenizer()
    tokenizer.save_pretrained(directory)
    text_config = {"hf_tokenizer_name": "tiny", "vocab_size": len(tokenizer), "pool_type": "eos", "eos_id": 2}
    save_open_clip(directory, text_config=text_config, preprocess_config={"resize_mode": "squash"})


def save_open_clip_siglip2(directory):
    tokenizer = build_gemma_tokenizer()
    tokenizer.save_pretrained(directory)
    text_config = {"hf_tokenizer_name": "tiny", "vocab_size": len(tokenizer), "context_length": 64}
    text_config |= {"tokenizer_kwargs": {"clean": "canonicalize"}, "act_kwargs": {"approximate": "tanh"}}
    text_config |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
    vision_config = build_timm_config("vit_base_patch16_siglip_224", pool="map", projection="linear")
    save_open_clip(directory, vision_config, text_config, custom_text=True, preprocess_config={"resize_mode": "squash"})


def save_eva02(directory):
    save_open_clip(directory, build_timm_config("eva02_base_patch16_clip_224", pool="token"), custom_text=True)


def save_perception_encoder(directory):
    vision_config = build_timm_config("vit_pe_core_base_patch16_224", pool="map")
    preprocess_config = {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "bilinear", "resize_mode": "squash"}
    save_open_clip(
        directory, vision_config, {"context_length": 32}, custom_text=True, preprocess_config=preprocess_config
    )


def build_timm_config(model_name, pool, projection=None):
    return {
        "image_size": IMAGE_SIZE,
        "timm_model_name": model_name,
        "timm_pool": pool,
        "timm_proj": projection,
        "timm_model_kwargs": TIMM_SIZE,
    }


# The keys are the first two columns of the table in docs/backbones.md.
FAMILY_SAVERS = {
    ("CLIP, MetaCLIP", "transformers"): tiny_models.save_clip,
    ("CLIP, MetaCLIP", "open_clip"): save_open_clip_quick_gelu,
    ("CLIP ResNet", "open_clip"): tiny_models.save_open_clip_resnet,
    ("MetaCLIP 2", "transformers"): save_metaclip2,
    ("MetaCLIP 2", "open_clip"): save_open_clip_metaclip2,
    ("SigLIP", "transformers"): tiny_models.save_siglip,
    ("SigLIP", "open_clip"): tiny_models.save_open_clip_siglip,
    ("SigLIP 2", "transformers"): save_siglip2,
    ("SigLIP 2", "open_clip"): save_open_clip_siglip2,
    ("EVA02", "open_clip"): save_eva02,
    ("PE", "open_clip"): save_perception_encoder,
}


def save_family(family, directory):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        FAMILY_SAVERS[family](directory)
    return directory
