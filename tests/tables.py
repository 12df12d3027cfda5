"""A small table dataset with splits, groups and subjects."""

import csv
import random

from sas.data.textures import render_texture
from tests.images import COLORS, save_image


def save_table(directory, splits=("train", "val", "test"), changes=None):
    """Four images per split and class, named `SPLIT-CLASS-INDEX.png`. `changes` overrides cells, by file stem."""
    rows = []
    for split in splits:
        for label in ("apple", "plum"):
            for index in range(4):
                stem = f"{split}-{label}-{index}"
                save_image(directory / f"{stem}.png", COLORS[label], seed=list(f"{directory.name}{stem}".encode()))
                row = {"path": f"{stem}.png", "label": label, "split": split, "group": "ab"[index % 2], "subject": ""}
                rows.append(row | (changes or {}).get(stem, {}))
    path = directory / f"{directory.name}.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def save_resized_copy(original_path, copy_path):
    """Overwrites both files: one with a texture, the other with a smaller JPEG of it."""
    image = render_texture("brick", (200, 160), random.Random(0))
    image.save(original_path)
    image.resize((150, 120)).save(copy_path, "JPEG", quality=80)
