import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from sas.data.duplicates import DuplicateIndex, find_matching_pairs, load_thumbnails
from sas.data.image_inspection import ImageIssue, describe_center_crop, inspect_images
from sas.data.images import encode_image, load_image
from sas.errors import SasError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS).resize((192, 256), Image.Resampling.BICUBIC)
JPEG_BYTES = encode_image(IMAGE, "JPEG", quality=90)


def save_with_alpha(path, image, alpha):
    Image.fromarray(np.dstack([image, np.broadcast_to(np.uint8(alpha), (256, 192))])).save(path)


def save_large_metadata(path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "x" * 2_000_000, zip=True)
    IMAGE.save(path, pnginfo=metadata, icc_profile=bytes(2_000_000))


CASES = {
    "clean.jpg": (IMAGE.save, ()),
    "trailing_data.jpg": (lambda path: path.write_bytes(JPEG_BYTES + b"video"), ()),
    "no_end_marker.jpg": (lambda path: path.write_bytes(JPEG_BYTES[:-2]), (ImageIssue.TRUNCATED,)),
    "short.jpg": (lambda path: path.write_bytes(JPEG_BYTES[:-60]), (ImageIssue.TRUNCATED,)),
    "metadata.png": (save_large_metadata, ()),
    "pages.tif": (lambda path: IMAGE.save(path, save_all=True, append_images=[IMAGE]), (ImageIssue.MULTI_FRAME,)),
    "12_bit.tif": (Image.fromarray(np.uint16(IMAGE.convert("L")) * 16).save, (ImageIssue.UNDERSCALED,)),
    "16_bit.tif": (Image.fromarray(np.uint16(IMAGE.convert("L")) * 257).save, ()),
    "infrared.tif": (lambda path: save_with_alpha(path, IMAGE, 15), (ImageIssue.TRANSLUCENT,)),
    "cutout.png": (lambda path: save_with_alpha(path, IMAGE, 255 * np.tri(256, 192)), ()),
    "white_on_transparent.png": (
        lambda path: save_with_alpha(path, Image.new("RGB", IMAGE.size, "white"), 255 * np.tri(256, 192)),
        (ImageIssue.INVISIBLE,),
    ),
}


@pytest.mark.parametrize("decode_all", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_inspect_images_reports_issues(name, decode_all, tmp_path):
    save, expected_issues = CASES[name]
    save(tmp_path / name)
    (inspection,) = inspect_images([tmp_path / name], decode_all).values()
    assert (inspection.issues, inspection.error) == (expected_issues, None)


def test_truncated_jpeg_keeps_its_rows_up_to_a_limit(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG_BYTES[:-60])
    assert np.abs(np.asarray(load_image(tmp_path / "a.jpg"), int) - IMAGE)[:224].mean() < 3
    (tmp_path / "a.jpg").write_bytes(JPEG_BYTES[: len(JPEG_BYTES) // 2])
    with pytest.raises(SasError, match="of its rows are missing"):
        load_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("malformed_tag", [282, 296])
def test_orientation_survives_malformed_exif_tag(malformed_tag, tmp_path):
    orientation_entry = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
    ascii_entry = struct.pack("<HHI4s", malformed_tag, 2, 3, b"72")  # a numeric tag, stored as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + ascii_entry + bytes(4)
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=90)
    assert np.abs(np.asarray(load_image(tmp_path / "a.jpg"), int) - IMAGE).mean() < 3


def test_center_crop_warning_needs_elongated_images(tmp_path):
    IMAGE.save(tmp_path / "usual.png")
    IMAGE.resize((256, 64)).save(tmp_path / "wide.png")
    assert describe_center_crop(inspect_images([tmp_path / "usual.png"], False)) == []
    assert "discards 75%" in describe_center_crop(inspect_images([tmp_path / "wide.png"], False))[0]


@pytest.mark.parametrize("transpose", Image.Transpose)
def test_mirrored_and_rotated_copies_match(transpose, tmp_path):
    paths = [tmp_path / name for name in ("original.png", "other.png", "copy.jpg")]
    for path, image in zip(paths, (IMAGE, IMAGE.rotate(30), IMAGE.transpose(transpose)), strict=True):
        image.save(path)
    assert set(find_matching_pairs(load_thumbnails(paths), match_low_contrast=False)) == {(0, 2), (2, 0)}
    assert DuplicateIndex(paths[:2]).find_matches(paths[2]) == paths[:1]
