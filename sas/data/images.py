"""Image decoding and encoding, and views, which identify a crop of an image file without loading it."""

import base64
import struct
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from pillow_heif import register_heif_opener

from sas.errors import SasError, get_error_summary
from sas.utils.files import hash_file, hash_json
from sas.utils.parallel import get_allowed_cpu_count
from sas.utils.progress import track_progress

_SUFFIXES = "avif bmp gif heic heif hif j2k jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tga tif tiff webp"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())

Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the width and height
FULL_BOX: Box = (0.0, 0.0, 1.0, 1.0)
DECODER_THREAD_COUNT = get_allowed_cpu_count()
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError)
JPEG_END_MARKER = b"\xff\xd9"
MAX_TRUNCATED_FRACTION = 0.25  # of a JPEG's rows
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ORIENTATION_METADATA_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")

register_heif_opener()
# Pillow warns at 89 megapixels, which phones exceed. It still refuses images of twice that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# The default of 1 MB per chunk rejects the color profiles and comments that scanners and editors write.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def load_image(path: Path) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF orientation applied and its transparency composited over white."""
    return convert_to_rgb(decode_image(path)[0], path)


def decode_image(path: Path) -> tuple[Image.Image, bool]:
    """Return the upright first frame in the file's color mode, and whether the file is a truncated JPEG."""
    try:
        with Image.open(path) as file:
            try:
                file.load()
            except OSError as error:
                if file.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                    raise
                return apply_orientation(_decode_truncated_jpeg(path)), True
            return apply_orientation(file), False
    except DECODING_ERRORS as error:
        raise SasError(
            f"Cannot read the image {path} ({get_error_summary(error)}). Replace it with a JPEG or PNG, or remove it."
        ) from error


def convert_to_rgb(image: Image.Image, path: str | Path) -> Image.Image:
    """Convert a decoded image to 8-bit RGB over a white background. `path` is for error messages."""
    if has_high_bit_depth(image):
        image = _convert_to_8_bit(image, path)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has 16-bit, 32-bit or floating-point pixels."""
    return image.mode.startswith(("I", "F"))


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. It is 1 if the tag is absent or unreadable."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = int(value[0] if isinstance(value, tuple | bytes) else value)
    except (*DECODING_ERRORS, TypeError, IndexError, struct.error):
        return 1
    return orientation if orientation in TRANSPOSE_BY_ORIENTATION else 1


def apply_orientation(image: Image.Image) -> Image.Image:
    """Return an upright copy. `ImageOps.exif_transpose` re-encodes every tag, and so fails on a malformed one."""
    transpose = TRANSPOSE_BY_ORIENTATION.get(read_orientation(image))
    upright_image = image.copy() if transpose is None else image.transpose(transpose)
    for key in ORIENTATION_METADATA_KEYS:  # otherwise another library would apply the orientation again
        upright_image.info.pop(key, None)
    return upright_image


def _decode_truncated_jpeg(path: Path) -> Image.Image:
    """Decode with an appended end marker, after which libjpeg fills the missing rows with gray."""
    image = Image.open(BytesIO(path.read_bytes() + JPEG_END_MARKER))
    pixels = np.asarray(image)
    gray_row_mask = (np.abs(pixels.reshape(len(pixels), -1).astype(np.int16) - 128) <= 1).all(axis=1)
    missing_fraction = np.logical_and.accumulate(gray_row_mask[::-1]).mean()
    if missing_fraction > MAX_TRUNCATED_FRACTION:
        raise ValueError(f"the file is truncated, and {missing_fraction:.0%} of its rows are missing")
    return image


def _convert_to_8_bit(image: Image.Image, path: str | Path) -> Image.Image:
    """Rescale a 16-bit or floating-point image. Pillow's `convert` would clip it instead."""
    values = np.asarray(image)
    max_value = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= max_value:
        raise SasError(f"The image {path} has values outside 0 to {max_value}. Save it with 8 or 16 bits.")
    return Image.fromarray(np.rint(values * (255 / max_value)).astype(np.uint8))


def check_images(paths: Iterable[Path]) -> None:
    """Raise one error that lists every unreadable file, so that a run fails before its slow stages."""
    if errors := find_unreadable_images(paths):
        raise SasError("\n".join(errors.values()))


def find_unreadable_images(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the error message of each file that cannot be decoded."""

    def get_decoding_error(path: Path) -> str | None:
        try:
            load_image(path)
        except SasError as error:
            return str(error)
        return None

    unique_paths = list(dict.fromkeys(paths))
    errors: dict[Path, str] = {}
    with (
        ThreadPoolExecutor(DECODER_THREAD_COUNT) as executor,
        track_progress("Checking images", len(unique_paths)) as advance,
    ):
        for path, message in zip(unique_paths, executor.map(get_decoding_error, unique_paths), strict=True):
            if message:
                errors[path] = message
            advance(1)
    return errors


def encode_image(image: Image.Image, image_format: str, **options: int) -> bytes:
    """Return the file content of `image` in a Pillow format, such as "PNG"."""
    buffer = BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(image, "JPEG", quality=85)).decode()


@dataclass(frozen=True)
class View:
    """An image file, or a crop of it. A crop is resized to the model's input size without further cropping."""

    path: Path
    box: Box | None = None
    flipped: bool = False

    @property
    def fingerprint(self) -> str:
        return hash_json(hash_file(self.path), self.box, self.flipped)

    def load(self) -> Image.Image:
        """Decode the file, then crop and mirror it. A crop has at least one pixel."""
        image = load_image(self.path)
        if self.box:
            width, height = image.size
            left, top, right, bottom = (round(edge) for edge in np.multiply(self.box, image.size * 2))
            left = min(left, width - 1)
            top = min(top, height - 1)
            image = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        return ImageOps.mirror(image) if self.flipped else image

    def crop(self, box: Box, flipped: bool = False) -> View:
        """Return the view of `box`, whose coordinates are fractions of this view."""
        left, top, right, bottom = self.box or FULL_BOX
        crop_left, crop_right = [round(left + fraction * (right - left), 4) for fraction in box[::2]]
        crop_top, crop_bottom = [round(top + fraction * (bottom - top), 4) for fraction in box[1::2]]
        return View(self.path, (crop_left, crop_top, crop_right, crop_bottom), flipped)
