import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms import RandomResizedCrop

from sas.data.augmentation import sample_random_crop
from sas.data.images import View, check_images, load_image
from sas.errors import SasError

GRAY_IMAGE = Image.fromarray(np.kron([[30, 120, 200], [250, 60, 160]], np.ones((16, 16))).astype(np.uint8))
RGB_IMAGE = GRAY_IMAGE.convert("RGB")


def save_rotated(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    RGB_IMAGE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


IMAGE_WRITERS = {
    "gray.png": GRAY_IMAGE.save,
    "cmyk.jpg": lambda path: RGB_IMAGE.convert("CMYK").save(path, quality=100),
    "palette.gif": RGB_IMAGE.quantize().save,
    "alpha.png": RGB_IMAGE.convert("RGBA").save,
    "16_bit.png": Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257).save,
    "16_bit.tif": Image.fromarray((np.asarray(GRAY_IMAGE).astype(np.uint16) * 257).astype(">u2")).save,
    "float.tiff": Image.fromarray(np.asarray(GRAY_IMAGE, np.float32) / 255).save,
    "lossless.webp": lambda path: RGB_IMAGE.save(path, lossless=True),
    "lossless.jp2": RGB_IMAGE.save,
    "lossless.heic": lambda path: RGB_IMAGE.save(path, quality=-1, chroma=444),
    "ROTATED.JPG": save_rotated,
    "rotated.tif": save_rotated,
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_load_image_is_invariant_to_format(name, tmp_path):
    IMAGE_WRITERS[name](tmp_path / name)
    RGB_IMAGE.save(tmp_path / "clean.png")
    np.testing.assert_allclose(np.asarray(load_image(tmp_path / name), int), np.asarray(RGB_IMAGE, int), atol=2)
    boxes = {
        sample_random_crop(View(tmp_path / file), random.Random(0), (0.2, 0.4)).box for file in (name, "clean.png")
    }
    assert len(boxes) == 1


def test_load_image_composites_transparency_over_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_check_images_lists_every_unreadable_file(tmp_path):
    RGB_IMAGE.save(tmp_path / "good.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:100])
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(SasError) as error_info:
        check_images(tmp_path / name for name in ("truncated.jpg", "good.jpg", "page.jpg", "absent.jpg"))
    assert [name in str(error_info.value) for name in ("truncated.", "good.", "page.", "absent.")] == [
        True,
        False,
        True,
        True,
    ]


def test_load_image_rejects_oversized_image(tmp_path):
    Image.new("1", (14000, 14000)).save(tmp_path / "huge.png")
    with pytest.raises(SasError, match="exceeds limit"):
        load_image(tmp_path / "huge.png")


@pytest.mark.parametrize("size", [(1, 9000), (9000, 1), (1, 1)])
def test_backbone_embeds_extreme_aspect_ratios(size, tmp_path, tiny_backbone):
    Image.new("RGB", size, "red").save(tmp_path / "thin.png")
    view = View(tmp_path / "thin.png")
    features = tiny_backbone().embed_images(
        [view, sample_random_crop(view, random.Random(0), (0.1, 1)), view.crop((0.65,) * 2 + (1, 1))]
    )
    assert torch.allclose(features, features[:1], atol=1e-5)


def test_random_crop_matches_torchvision_distribution(tmp_path):
    image = Image.new("RGB", (500, 300))
    image.save(tmp_path / "a.png")
    torch.manual_seed(0)
    torchvision_boxes = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    expected = np.mean(torchvision_boxes, axis=0) / [300, 500, 300, 500]
    rng = random.Random(0)
    left, top, right, bottom = np.transpose(
        [sample_random_crop(View(tmp_path / "a.png"), rng, (0.08, 1)).box for _ in range(1500)]
    )
    np.testing.assert_allclose(np.mean([top, left, bottom - top, right - left], axis=1), expected, atol=0.02)
