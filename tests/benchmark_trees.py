"""Miniature directory trees in the layouts of the published benchmarks."""

import json
from itertools import count

from sas.data.benchmarks.registry import FEW_SHOT_BENCHMARKS, IMAGENET_VARIANTS
from tests.images import save_image

CLASS_NAMES = ["apple", "leaf", "plum", "sea_lion"]
WORDNET_IDS = ["n01440764", "n01443537", "n01484850", "n01491361"]
IMAGES_PER_CLASS = {"train": 3, "val": 1, "test": 2}
SPLIT_ROWS = {
    split: [
        [f"{split}{label}{index}.jpg", label, name] for label, name in enumerate(CLASS_NAMES) for index in range(size)
    ]
    for split, size in IMAGES_PER_CLASS.items()
}


def save_coop_root(root):
    """Write CoOp's 15 benchmarks with four classes each. ImageNet-A and ImageNet-R have only the odd labels."""
    seeds = count()
    for spec in FEW_SHOT_BENCHMARKS + IMAGENET_VARIANTS:
        directory = root / spec.directory_name
        for relative_path, label in _list_images(spec):
            color = (60 * label, 200 - 50 * label, 120)
            save_image(directory / spec.image_directory / relative_path, color, next(seeds))
        _save_annotations(directory, spec)
    return root


def _list_images(spec):
    if not spec.name.startswith("ImageNet"):
        return [(file_name, label) for rows in SPLIT_ROWS.values() for file_name, label, _ in rows]
    split_directories = {"train": "train", "test": "val"} if spec.name == "ImageNet" else {"test": "."}
    return [
        (f"{split_directory}/{label if spec.name == 'ImageNetV2' else WORDNET_IDS[label]}/{file_name}", label)
        for split, split_directory in split_directories.items()
        for file_name, label, _ in SPLIT_ROWS[split]
        if spec.class_count == 1000 or label % 2
    ]


def _save_annotations(directory, spec):
    if spec.name.startswith("ImageNet"):
        (directory / "classnames.txt").write_text("\n".join(map(" ".join, zip(WORDNET_IDS, CLASS_NAMES, strict=True))))
    elif spec.name == "FGVCAircraft":
        (directory / "variants.txt").write_text("\n".join(name.replace("_", " ") for name in CLASS_NAMES) + "\n")
        for split, rows in SPLIT_ROWS.items():
            lines = [f"{file_name.removesuffix('.jpg')} {name.replace('_', ' ')}\n" for file_name, _, name in rows]
            (directory / f"images_variant_{split}.txt").write_text("".join(lines))
    else:
        (directory / spec.marker_pattern).write_text(json.dumps(SPLIT_ROWS))
