"""Tiny random models: the backbones of `sas.testing`, a segmenter and a diffusion pipeline."""

import torch

from sas.testing.tiny_models import BACKBONE_SAVERS, save_segmenter


def save_diffusion(directory):
    from tests.pseudo.tiny_pipelines import save_tiny_pipeline  # imports diffusers, which takes seconds

    save_tiny_pipeline("stable_diffusion", directory)


def save_tiny_model(name, directory):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        {**BACKBONE_SAVERS, "diffusion": save_diffusion, "dino": save_segmenter}[name](directory)
    return directory
