from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from sas.backbones.adapting import AdaptedTowers
from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone

VIT_NAMES = ["clip", "open_clip", "siglip"]
TEXTS = ["a photo of a cat.", "a photo of a dormouse."]


@pytest.fixture
def pixels():
    torch.manual_seed(0)
    return torch.randn(2, 3, 32, 32)


def perturb_weights(adapted):
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return adapted


@pytest.mark.parametrize("name", VIT_NAMES)
def test_adapted_towers_start_at_backbone_and_leave_it_frozen(name, tiny_backbone, pixels, cache_directory):
    backbone = tiny_backbone(name)
    frozen_features = backbone.encode_images(pixels), backbone.encode_texts(TEXTS)
    adapted = AdaptedTowers(backbone).add_lora(["text", "image"], 2, 1, 0.25).tune_image_norms().eval()
    assert len(adapted.state_dict()) == 2 * 3 * 3 * 2 + 3 * 2 * 2  # towers, blocks, projections, factors; norms
    assert_close((adapted.encode_images(pixels), adapted.encode_texts(TEXTS)), frozen_features)
    perturb_weights(adapted)
    assert not torch.allclose(adapted.encode_images(pixels), frozen_features[0], atol=1e-3)
    assert not torch.allclose(adapted.encode_texts(TEXTS), frozen_features[1], atol=1e-3)
    assert_close((backbone.encode_images(pixels), backbone.encode_texts(TEXTS)), frozen_features, atol=0, rtol=0)
    assert not any(weight.requires_grad for tower in (backbone.text, backbone.image) for weight in tower.parameters())
    assert not list(cache_directory.glob("*/*"))


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_add_lora_matches_merged_weights(name, tiny_backbone, pixels):
    """open_clip's towers are compared with the official code instead."""
    backbone = tiny_backbone(name)
    adapted = perturb_weights(AdaptedTowers(backbone).add_lora(["image"], 4, 3, 0)).eval()
    merged = deepcopy(backbone.image)
    for index, block in enumerate(merged.blocks):
        for projection in ("q_proj", "k_proj", "v_proj"):
            down, up = (
                adapted.weights[f"image_{index}_self_attn_{projection}_lora_{factor}_weight"] for factor in "AB"
            )
            getattr(block.self_attn, projection).weight.data += 3 / 4**0.5 * up @ down
    assert_close(adapted.encode_images(pixels), merged(pixels).features, atol=1e-5, rtol=0)


@torch.no_grad()
def test_adapted_towers_evaluate_without_dropout_or_stale_features(tiny_backbone):
    adapted = perturb_weights(AdaptedTowers(tiny_backbone()).add_lora(["text"], 2, 1, 0.5))
    assert not torch.equal(adapted.train().encode_texts(TEXTS), adapted.encode_texts(TEXTS))
    first = adapted.eval().encode_texts(TEXTS)
    assert_close(adapted.encode_texts(TEXTS[::-1]).flip(0), first)
    assert not torch.allclose(perturb_weights(adapted).encode_texts(TEXTS[::-1]).flip(0), first)


@pytest.mark.parametrize("name", ["clip", "open_clip"])
def test_adapted_towers_keep_trainable_weights_in_fp32(name, model_directory, pixels):
    backbone = load_backbone(str(model_directory(name)), Hardware(torch.device("cpu"), "bf16"))
    adapted = perturb_weights(AdaptedTowers(backbone).add_lora(["text", "image"], 2, 1, 0).tune_image_norms())
    (adapted.encode_images(pixels) @ adapted.encode_texts(TEXTS).T).sum().backward()
    assert all(weight.dtype == torch.float32 and weight.grad.any() for weight in adapted.parameters())
