"""Tiny random diffusion pipelines, each with the pipeline class and scheduler configuration of a released model."""

from functools import partial

import diffusers
import torch
import transformers

from sas.testing.tiny_models import build_clip_text_config, build_clip_tokenizer

BETA_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
TEXT_WIDTH = 32


def build_text_encoder(tokenizer, model_class=transformers.CLIPTextModel):
    return model_class(transformers.CLIPTextConfig(**build_clip_text_config(tokenizer), projection_dim=TEXT_WIDTH))


def build_vae(**overrides):
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **overrides,
    )


def build_unet(cross_attention_dim=TEXT_WIDTH, **overrides):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=cross_attention_dim,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **overrides,
    )


def build_stable_diffusion(scheduler_class, **scheduler_config):
    tokenizer = build_clip_tokenizer()
    return diffusers.StableDiffusionPipeline(
        unet=build_unet(),
        vae=build_vae(),
        text_encoder=build_text_encoder(tokenizer),
        tokenizer=tokenizer,
        scheduler=getattr(diffusers, scheduler_class)(**BETA_SCHEDULE, **scheduler_config),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_sdxl(scheduler_class, **scheduler_config):
    tokenizer = build_clip_tokenizer()
    unet = build_unet(
        cross_attention_dim=2 * TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + TEXT_WIDTH,
    )
    return diffusers.StableDiffusionXLPipeline(
        unet=unet,
        vae=build_vae(),
        text_encoder=build_text_encoder(tokenizer),
        text_encoder_2=build_text_encoder(tokenizer, transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        scheduler=getattr(diffusers, scheduler_class)(**BETA_SCHEDULE, **scheduler_config),
    )


def build_flux(guidance_embeds):
    tokenizer = build_clip_tokenizer()
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=guidance_embeds,
        axes_dims_rope=(4, 2, 2),
    )
    t5_config = transformers.T5Config(vocab_size=len(tokenizer), d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    return diffusers.FluxPipeline(
        transformer=transformer,
        vae=build_vae(shift_factor=0.1),
        text_encoder=build_text_encoder(tokenizer),
        text_encoder_2=transformers.T5EncoderModel(t5_config),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=guidance_embeds),
    )


PIPELINE_BUILDERS = {
    "stable_diffusion": partial(build_stable_diffusion, "PNDMScheduler", skip_prk_steps=True),
    "sd_turbo": partial(build_stable_diffusion, "EulerDiscreteScheduler", timestep_spacing="trailing"),
    "sdxl": partial(build_sdxl, "EulerDiscreteScheduler", timestep_spacing="leading"),
    "sdxl_turbo": partial(build_sdxl, "EulerAncestralDiscreteScheduler", timestep_spacing="trailing"),
    "flux_dev": partial(build_flux, guidance_embeds=True),
    "flux_schnell": partial(build_flux, guidance_embeds=False),
}


def save_tiny_pipeline(name, output_directory):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        PIPELINE_BUILDERS[name]().save_pretrained(output_directory)
    return output_directory
