"""The checks that every backbone family passes. A new family is a row in `FAMILY_SAVERS` and in docs/backbones.md."""

import os
import re
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from sas.backbones.backbone import ImageBatch
from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone
from sas.data.classes import LabelSpace
from sas.data.dataset import get_views
from sas.data.images import View, load_image
from sas.errors import SasError
from sas.methods.building import build_method
from sas.methods.registry import METHODS
from tests.backbones.model_families import FAMILY_SAVERS, save_family
from tests.conftest import CPU
from tests.images import save_image

MANUAL = (Path(__file__).parents[2] / "docs" / "backbones.md").read_text()
CONTEXT_TEXT = "a photo of a"
CLASS_NAMES = ["cat.", "Great Pyrenees.", "737-800.", "cat.", "DHC-6, a type of aircraft.", "sign_post  (UK)"]
# These download 3.6 GB, so they run only with SAS_TEST_LARGE_MODELS=1.
LARGE_MODELS = [
    ("google/siglip2-base-patch16-224", ("SigLIP 2", "transformers")),
    ("hf-hub:timm/ViT-B-16-SigLIP2", ("SigLIP 2", "open_clip")),
    ("hf-hub:timm/vit_base_patch16_clip_224.openai", ("CLIP, MetaCLIP", "open_clip")),
]


@pytest.fixture(scope="module", params=FAMILY_SAVERS, ids=" in ".join)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def family_directory(family, tmp_path_factory):
    return save_family(family, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def backbone(family_directory):
    return load_backbone(str(family_directory), CPU)


@torch.no_grad()
def compute_library_features(family, name, texts, image):
    """Return the text features, image features and logit scale as the family's documentation computes them."""
    family_name, library = family
    if library == "open_clip":
        model, preprocess = open_clip.create_model_from_pretrained(name)
        text_features = model.eval().encode_text(open_clip.get_tokenizer(name)(texts))
        return text_features, model.encode_image(preprocess(image)[None]), model.logit_scale.exp()
    if family_name == "SigLIP 2":  # it was trained on lower case, but its published tokenizer is cased
        texts = [text.lower() for text in texts]
    model = AutoModel.from_pretrained(name)
    context_length = model.config.text_config.max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=context_length, return_tensors="pt")
    pixels = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    text_features = model.get_text_features(tokens.input_ids).pooler_output
    return text_features, model.get_image_features(**pixels).pooler_output, model.logit_scale.exp()


def assert_matches_library(backbone, family, name, image_path):
    prompts = [f"{CONTEXT_TEXT} {class_name}" for class_name in CLASS_NAMES]
    text_features, image_features, logit_scale = compute_library_features(family, name, prompts, load_image(image_path))
    assert_close(backbone.embed_texts(prompts), text_features, atol=1e-4, rtol=0)
    # A soft prompt that is initialized from text starts at the zero-shot model.
    context = backbone.get_token_embeddings(CONTEXT_TEXT)
    assert_close(backbone.encode_texts(CLASS_NAMES, context), text_features, atol=1e-4, rtol=0)
    # Pillow and torchvision can round a resized pixel differently.
    assert torch.cosine_similarity(backbone.embed_images([View(image_path)]), image_features) > 0.9995
    assert backbone.logit_scale == pytest.approx(logit_scale.item())
    assert backbone.dimension == image_features.shape[1]


def test_backbone_matches_library_features(backbone, family, family_directory, tmp_path):
    name = f"local-dir:{family_directory}" if family[1] == "open_clip" else family_directory
    assert_matches_library(backbone, family, name, save_image(tmp_path / "image.png", size=(88, 42)))


def test_manual_lists_supported_methods(backbone, family, dataset):
    table_rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in MANUAL.splitlines()]
    (method_group,) = (cells[3] for cells in table_rows if tuple(cells[:2]) == family)
    (method_list,) = (cells[1] for cells in table_rows if cells[0] == "Text and adapter")
    expected_methods = {"All": set(METHODS), "Text and adapter": set(re.findall(r"`(\w+)`", method_list))}[method_group]
    classes = LabelSpace(tuple(replace(class_info, attributes=("red", "round")) for class_info in dataset.classes))
    shots = dataset.train[::6]
    images = ImageBatch(backbone.load_pixel_values(get_views(shots)))

    supported_methods = set()
    for name in METHODS:
        try:
            method = build_method(name, {}, backbone, classes)
        except SasError:
            continue
        method.prepare(shots, classes)
        assert method.train()(images, classes).logits.isfinite().all(), name
        supported_methods.add(name)

    assert supported_methods == expected_methods


@pytest.mark.pretrained
def test_default_backbone_matches_library_features(tmp_path):
    name = "google/siglip-base-patch16-224"
    backbone = load_backbone(name, CPU)
    image_path = save_image(tmp_path / "image.png")
    assert_matches_library(backbone, ("SigLIP", "transformers"), name, image_path)
    assert backbone.name == f"{name}@{backbone.revision}"
    assert not backbone.text.tokenizer.corrections
    bf16_features = load_backbone(name, Hardware(CPU.device, "bf16")).embed_images([View(image_path)])
    assert torch.cosine_similarity(bf16_features, backbone.embed_images([View(image_path)])) > 0.999


@pytest.mark.pretrained
@pytest.mark.skipif(not os.environ.get("SAS_TEST_LARGE_MODELS"), reason="set SAS_TEST_LARGE_MODELS=1 to download")
@pytest.mark.parametrize(("name", "pretrained_family"), LARGE_MODELS)
def test_large_backbone_matches_library_features(name, pretrained_family, tmp_path):
    backbone = load_backbone(name.removeprefix("hf-hub:"), CPU)
    assert_matches_library(backbone, pretrained_family, name, save_image(tmp_path / "image.png"))
