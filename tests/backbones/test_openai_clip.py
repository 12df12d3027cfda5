"""The backbone of the paper's recipes computes the logits of OpenAI's CLIP."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from torch.testing import assert_close

from sas.backbones.loading import load_backbone
from sas.data.images import View
from sas.pipeline.recipes import read_recipe
from tests.conftest import CPU

PROMPTS = [f"a photo of a {name}." for name in ("red circle", "blue square", "green stripe pattern", "dog")]
# (images, prompts). Computed in fp32 from the same weights by OpenAI's model, tokenizer and preprocessing code, as
# included in github.com/1adrianb/lasp at commit 5b1e8d9.
EXPECTED_LOGITS = [
    [31.946, 24.834, 23.762, 22.111],
    [23.375, 33.483, 24.304, 22.323],
    [17.516, 23.621, 34.131, 20.375],
]


def save_shape_images(directory):
    """Save a red circle, a blue square and green stripes. The size makes the resize and the center crop both round."""
    rows, columns = np.mgrid[:241, :320]
    masks = {
        "red": np.hypot(rows - 120, columns - 160) < 80,
        "blue": np.maximum(abs(rows - 120), abs(columns - 160)) < 70,
        "green": columns % 40 < 20,
    }
    for color, mask in masks.items():
        image = Image.new("RGB", (320, 241), "white")
        image.paste(color, mask=Image.fromarray(mask))
        image.save(directory / f"{color}.png")
    return [View(directory / f"{color}.png") for color in masks]


@pytest.mark.pretrained
def test_paper_backbone_matches_openai_zero_shot_logits(tmp_path):
    backbone = load_backbone(read_recipe("paper")["backbone"], CPU)
    image_features = normalize(backbone.embed_images(save_shape_images(tmp_path)))
    text_features = normalize(backbone.embed_texts(PROMPTS))
    logits = backbone.logit_scale * image_features @ text_features.T
    assert_close(logits, torch.tensor(EXPECTED_LOGITS), atol=0.01, rtol=0)
