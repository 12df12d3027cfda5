import pytest

from sas.errors import SasError
from sas.methods.registry import METHODS, get_method_class
from sas.testing.checks import CHECKS
from sas.testing.fixture import MethodFixture

IMAGE_BLOCK_METHODS = ["maple", "promptsrc", "lasp", "cpl", "argue", "map", "clip_lora", "mmrlpp"]
BACKBONES_WITHOUT_IMAGE_BLOCKS = ["open_clip_resnet", "open_clip_siglip"]


@pytest.fixture
def build_fixture(tiny_backbone, fixture_images):
    def build_fixture(name, backbone, **options):
        method_class = get_method_class(name)
        return MethodFixture(method_class, method_class.Options(**options), tiny_backbone(backbone), fixture_images)

    return build_fixture


def run_checks(fixture):
    for check in CHECKS:
        check(fixture)


@pytest.mark.parametrize("backbone", ["clip", "open_clip", "siglip"])
@pytest.mark.parametrize("name", METHODS)
def test_method_passes_checks(name, backbone, build_fixture):
    run_checks(build_fixture(name, backbone))


@pytest.mark.parametrize("backbone", BACKBONES_WITHOUT_IMAGE_BLOCKS)
@pytest.mark.parametrize("name", IMAGE_BLOCK_METHODS)
def test_method_rejects_backbone_without_image_blocks(name, backbone, build_fixture):
    with pytest.raises(SasError, match=r"blocks of the image tower.*Choose a CLIP ViT"):
        build_fixture(name, backbone)


@pytest.mark.parametrize(
    ("name", "backbone", "options"),
    [
        ("cocoop", "open_clip_resnet", {}),
        ("tip_adapter_f", "open_clip_resnet", {"crops": 2}),
        ("argue", "open_clip_resnet", {"tune_norms": False, "unseen_names": True}),
        ("clip_lora", "open_clip_siglip", {"towers": "text"}),
        ("clip_lora", "clip", {"towers": "image"}),
    ],
)
def test_method_passes_checks_with_nondefault_options(name, backbone, options, build_fixture):
    run_checks(build_fixture(name, backbone, **options))
