import pytest
import torch
from torch.testing import assert_close

from sas.backbones import quantization
from sas.backbones.adapting import AdaptedTowers
from sas.backbones.hardware import Hardware, select_hardware
from sas.backbones.loading import load_backbone
from sas.data.dataset import get_views
from sas.errors import SasError

INT8 = Hardware(torch.device("cpu"), "int8")


@pytest.mark.parametrize("name", ["siglip", "open_clip"])
def test_int8_features_approximate_fp32_and_ignore_batch(name, model_directory, tiny_backbone, dataset, monkeypatch):
    views = get_views(dataset.test)
    expected = tiny_backbone(name).embed_images(views)
    features = load_backbone(str(model_directory(name)), INT8).embed_images(views)
    assert torch.cosine_similarity(features, expected).min() > 0.995
    assert not torch.allclose(features, expected, atol=1e-4)  # the fp32 entries of the cache were not served

    monkeypatch.delattr(quantization, "_export_quantized_model")  # the second backbone must read the cached model
    backbone = load_backbone(str(model_directory(name)), INT8)
    assert_close(backbone.encode_images(backbone.load_pixel_values(views[:1])), features[:1], atol=0, rtol=0)


def test_int8_leaves_adapted_towers_and_gradients_in_fp32(model_directory, tiny_backbone):
    backbone = load_backbone(str(model_directory("clip")), INT8)
    pixels = torch.randn(2, 3, 32, 32)
    expected = tiny_backbone().encode_images(pixels)
    assert_close(AdaptedTowers(backbone).tune_image_norms().requires_grad_(False).encode_images(pixels), expected)
    features = backbone.encode_images(pixels.requires_grad_())
    assert features.requires_grad
    assert_close(features, expected)


def test_int8_works_without_writable_cache(model_directory, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    backbone = load_backbone(str(model_directory("clip")), INT8)
    assert backbone.encode_images(torch.randn(1, 3, 32, 32)).shape == (1, backbone.dimension)


def test_select_hardware_rejects_int8_on_gpu():
    with pytest.raises(SasError, match="int8 needs a CPU"):
        select_hardware("int8", torch.device("cuda"))
