"""A small dataset with a background shortcut, built from images that scikit-learn and scikit-image include."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from sklearn.datasets import load_digits

from sas.data.images import encode_image
from sas.data.textures import render_texture
from sas.utils.files import write_atomically

IMAGE_SIZE = 224
DIGIT_SIZE = 96
MAX_DIGIT_OFFSET = 12
DIGIT_THRESHOLD = 130
# Each class's name, digit and majority background in training.
CLASSES = (("digit three", 3, "grass"), ("digit eight", 8, "brick"))
TRAIN_IMAGE_COUNT = 12  # per class; all but one have the majority background
TEST_IMAGE_COUNT = 15  # per class and background


def create_demo_dataset(output_directory: Path) -> Path:
    """Write the images and return the path of their table. The splits share no digit and no background region."""
    digits = load_digits()
    rng = random.Random(0)
    backgrounds = [background for _, _, background in CLASSES]
    table_lines = ["path,label,split,group"]
    for (class_name, digit, majority), minority in zip(CLASSES, reversed(backgrounds), strict=True):
        assignments = [("train", majority)] * (TRAIN_IMAGE_COUNT - 1) + [("train", minority)]
        assignments += [("test", background) for background in backgrounds for _ in range(TEST_IMAGE_COUNT)]
        bitmaps = rng.sample(list(digits.images[digits.target == digit]), len(assignments))
        for index, ((split, background), bitmap) in enumerate(zip(assignments, bitmaps, strict=True)):
            image = render_texture(background, (IMAGE_SIZE, IMAGE_SIZE), rng, held_out=split == "test")
            _draw_digit(image, bitmap, rng)
            relative_path = f"{split}/{digit}-{index:02}.png"
            write_atomically(output_directory / relative_path, encode_image(image, "PNG"))
            table_lines.append(f"{relative_path},{class_name},{split},{background}")
    table_path = output_directory / "demo.csv"
    write_atomically(table_path, "\n".join(table_lines) + "\n")
    return table_path


def _draw_digit(image: Image.Image, bitmap: np.ndarray, rng: random.Random) -> None:
    """Draw `bitmap`, of shape (8, 8) with values in [0, 16], in white near the center of `image`."""
    mask = Image.fromarray(np.uint8(bitmap * 255 / 16)).resize((DIGIT_SIZE, DIGIT_SIZE), Image.Resampling.BICUBIC)
    mask = ImageOps.autocontrast(mask).point(lambda value: 255 if value > DIGIT_THRESHOLD else 0)
    margin = (IMAGE_SIZE - DIGIT_SIZE) // 2
    left = margin + rng.randint(-MAX_DIGIT_OFFSET, MAX_DIGIT_OFFSET)
    top = margin + rng.randint(-MAX_DIGIT_OFFSET, MAX_DIGIT_OFFSET)
    image.paste("white", (left, top), mask.filter(ImageFilter.GaussianBlur(1)))
