import re
import shutil
from pathlib import Path

import open_clip
import pytest

from sas.backbones.loading import load_backbone
from sas.errors import SasError
from sas.pseudo.segmentation import ForegroundSegmenter
from tests.conftest import CPU


@pytest.mark.parametrize(
    ("name", "expected_arguments"),
    [
        ("open_clip:ViT-B-16/openai", ("ViT-B-16", "openai", True)),
        ("ViT-B-16/laion2b_s34b_b88k", ("ViT-B-16", "laion2b_s34b_b88k", False)),
        ("ViT-B-16:metaclip_400m", ("ViT-B-16", "metaclip_400m", True)),
        ("ViT-B/16/openai", ("ViT-B-16", "openai", True)),
        ("hf-hub:timm/PE-Core-B-16", ("hf-hub:timm/PE-Core-B-16", None, None)),
        ("open_clip:timm/PE-Core-B-16", ("hf-hub:timm/PE-Core-B-16", None, None)),
        ("open_clip:hf-hub:timm/PE-Core-B-16", ("hf-hub:timm/PE-Core-B-16", None, None)),
    ],
)
def test_load_backbone_passes_name_tag_and_activation_to_open_clip(name, expected_arguments, monkeypatch):
    calls = []

    def record_call(model_name, require_pretrained, pretrained=None, force_quick_gelu=None):
        calls.append((model_name, pretrained, force_quick_gelu))
        raise RuntimeError(f"require_pretrained={require_pretrained}")

    monkeypatch.setattr(open_clip, "create_model", record_call)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SasError, match="require_pretrained=True"):
        load_backbone(name, CPU)
    assert calls == [expected_arguments]


@pytest.mark.parametrize("name", ["open_clip:ViT-B-16", "ViT-B-16", "ViT-B/16", "ViT-B-16/laion"])
def test_load_backbone_lists_tags_if_tag_is_missing_or_unknown(name):
    with pytest.raises(SasError, match=r"backbone=open_clip:ViT-B-16/TAG.*laion2b_s34b_b88k"):
        load_backbone(name, CPU)


def test_manual_examples_are_pretrained_open_clip_models():
    manual = (Path(__file__).parents[2] / "docs" / "backbones.md").read_text()
    examples = re.findall(r"`([A-Z][\w-]+)/(\w+)`", manual)
    assert examples
    assert [example for example in examples if not open_clip.get_pretrained_cfg(*example)] == []


@pytest.mark.parametrize("prefix", ["", "open_clip:", "local-dir:"])
def test_load_backbone_opens_open_clip_directory_with_timm_config(prefix, model_directory, tiny_backbone, tmp_path):
    directory = shutil.copytree(model_directory("open_clip"), tmp_path / "model")
    (directory / "config.json").write_text('{"architecture": "vit_base_patch16_clip_224"}')
    assert load_backbone(f"{prefix}{directory}", CPU).revision == tiny_backbone("open_clip").revision


def test_load_backbone_rejects_naflex_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "siglip2"}')
    with pytest.raises(SasError, match=r"NaFlex.*siglip2-base-patch16-224"):
        load_backbone(str(tmp_path), CPU)


def test_model_loading_does_not_fetch_hub_kernels(model_directory, monkeypatch):
    def fail_kernelize(*arguments, **options):
        raise AssertionError("asked for kernels")

    monkeypatch.setattr("transformers.modeling_utils.kernelize", fail_kernelize)
    assert load_backbone(str(model_directory("clip")), CPU).dimension
    assert not ForegroundSegmenter(str(model_directory("dino")), CPU).model.train().use_kernels
