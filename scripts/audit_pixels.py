"""Run the pixel-level detectors on real images, with and without an injected shortcut.

    python scripts/audit_pixels.py DATA/oxford_pets american_bulldog american_pit_bull_terrier

The second class gets a corner tag or a grating. An ERM head is trained on each version of the images.
"""

import argparse
import hashlib
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from tabulate import tabulate

from sas.audit.dataset import UNKNOWN, EmbeddingDataset
from sas.audit.detectors.frequency import analyze_frequency_bands
from sas.audit.detectors.region_masks import analyze_regions, build_standard_regions
from sas.audit.detectors.spray import analyze_heatmaps, compute_occlusion_heatmaps
from sas.audit.linear_probe import HeadTrainConfig, fit_head, standardize_features
from sas.backbones.loading import load_backbone
from sas.backbones.preprocessing import Preprocessing
from sas.data.classes import normalize_class_name
from sas.data.dataset import Sample
from sas.data.loading import load_dataset

SHORTCUTS = ("nothing", "tag", "grating")
GRATING_FREQUENCY = 7 / 32  # cycles per pixel: the center of band 3
TIMM_IMAGE_SIZE = 112  # half the usual size, so that many seeds are affordable
BATCH_SIZE = 8


class CachingEncoder:
    """An image encoder that caches by content, because the first class is identical in every version."""

    def __init__(self, name: str) -> None:
        self.cache: dict[bytes, np.ndarray] = {}
        if name.startswith("timm/"):
            model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
            config = model.pretrained_cfg
            self.encode = model
            self.preprocessing = Preprocessing(TIMM_IMAGE_SIZE, None, Image.BICUBIC, config["mean"], config["std"])
            self.device = torch.device("cpu")
        else:
            backbone = load_backbone(name)
            self.encode = backbone.encode_images
            self.preprocessing = backbone.preprocessing
            self.device = backbone.device

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        keys = [hashlib.sha256(image.tobytes()).digest() for image in images]
        missing = [(key, image) for key, image in zip(keys, images, strict=True) if key not in self.cache]
        for batch in map(dict, batched(missing, BATCH_SIZE, strict=False)):
            features = self.encode(self.preprocessing.normalize_images(list(batch.values()), self.device))
            self.cache.update(zip(batch, features.cpu().numpy(), strict=True))
        return np.stack([self.cache[key] for key in keys])

    def load_class_images(self, samples: Sequence[Sample], label: int) -> np.ndarray:
        views = [sample.view for sample in samples if sample.label == label]
        return np.stack(self.preprocessing.load_resized_images(views))


def inject_shortcut(images: np.ndarray, shortcut: str, amplitude: int) -> np.ndarray:
    size = images.shape[1]
    if shortcut == "grating":
        grating = amplitude * np.sin(2 * np.pi * GRATING_FREQUENCY * np.arange(size))
        return (images + grating[:, None]).clip(0, 255).astype(np.uint8)
    images = images.copy()
    if shortcut == "tag":
        tag_size = round(0.14 * size)
        checkerboard = (np.indices((tag_size, tag_size)) * 4 // tag_size).sum(0) % 2
        images[:, :tag_size, :tag_size] = np.array([(255, 0, 255), (255, 255, 0)])[checkerboard]
    return images


def run_detectors(
    encoder: CachingEncoder,
    train: list[np.ndarray],
    test: list[np.ndarray],
    class_names: Sequence[str],
    shortcut: str,
    seed: int,
    arguments: argparse.Namespace,
) -> None:
    """Print the detectors' results for one shortcut. `train` and `test` hold the images of each of two classes."""
    rng = np.random.default_rng(seed)
    fill_color = np.concatenate(train).mean((0, 1, 2))
    test = [rng.permutation(images)[: arguments.photos] for images in test]

    def build_split(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = np.concatenate([first, inject_shortcut(second, shortcut, arguments.amplitude)])
        return images, np.repeat([0, 1], [len(first), len(second)])

    images, labels = build_split(*train)
    scaler, (dataset,) = standardize_features(EmbeddingDataset(encoder(images), labels, np.full(len(labels), UNKNOWN)))
    head = fit_head(dataset, HeadTrainConfig(class_count=2, seed=seed))

    def classify(images: np.ndarray) -> np.ndarray:
        return head(scaler.transform(encoder(images)))

    images, labels = build_split(*test)
    recall = classify(images[labels == 1]).argmax(1).mean()
    clean_recall = classify(test[1]).argmax(1).mean()
    print(f"seed {seed}, {shortcut} injected: recall of '{class_names[1]}' {recall:.2f}, clean {clean_recall:.2f}")
    results = {}
    if shortcut != "grating" and "tag" in arguments.plants:
        regions = build_standard_regions(images.shape[1])
        results["regions"] = analyze_regions(classify, images, labels, regions, fill_color, seed)
        indices = np.flatnonzero(labels == 1)[: arguments.heatmaps]
        heatmaps = compute_occlusion_heatmaps(classify, images[indices], labels[indices], fill_color)
        results["spray"] = analyze_heatmaps(heatmaps, labels[indices], class_names, list(map(str, indices)), seed)
    if shortcut != "tag" and "grating" in arguments.plants:
        results["frequency"] = analyze_frequency_bands(classify, images, labels, class_names)
    for name, result in results.items():
        print(f"  {name}: {'FLAGGED' if result.flagged else 'not flagged'}. {result.summary}", flush=True)
        if arguments.tables:
            rows = [{key: value for key, value in row.items() if key != "heatmap"} for row in result.table]
            print(tabulate(rows, "keys", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("classes", nargs="+", type=normalize_class_name, help="class names, in pairs")
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224", help="or timm/resnet18.a1_in1k")
    parser.add_argument("--photos", type=int, default=16, help="test images per class")
    parser.add_argument("--heatmaps", type=int, default=8, help="images of the second class for SpRAy")
    parser.add_argument("--plants", nargs="+", choices=SHORTCUTS, default=list(SHORTCUTS), help="shortcuts to inject")
    parser.add_argument("--amplitude", type=int, default=16, help="the grating's amplitude, out of 255")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tables", action="store_true", help="print each detector's table")
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data)
    encoder = CachingEncoder(arguments.backbone)
    for class_names in batched(arguments.classes, 2, strict=True):
        labels = [dataset.classes.names.index(name) for name in class_names]
        train = [encoder.load_class_images(dataset.train, label) for label in labels]
        test = [encoder.load_class_images(dataset.test, label) for label in labels]
        for seed in arguments.seeds:
            for shortcut in arguments.plants:
                run_detectors(encoder, train, test, class_names, shortcut, seed, arguments)
    print(f"{len(encoder.cache)} images encoded")


if __name__ == "__main__":
    main()
