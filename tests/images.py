"""Small generated images."""

import numpy as np
from PIL import Image

COLORS = {"apple": (200, 40, 40), "leaf": (40, 180, 60), "plum": (70, 50, 200)}


def save_image(path, color=(128, 128, 128), seed=0, size=(40, 36)):
    pixels = np.random.default_rng(seed).normal(color, 40, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def save_class_directories(root, count=6, seed=0, colors=COLORS):
    for label, (name, color) in enumerate(colors.items()):
        for index in range(count):
            save_image(root / name / f"{index}.png", color, seed=(seed, label, index))
    return root
