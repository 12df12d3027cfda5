"""Train each method on three visually similar EuroSAT classes, with its default schedule.

    python scripts/methods_on_photos.py DATA/eurosat [METHOD ...] [--reduced]

Prints one Markdown row per method. The runs show whether a method learns, and are too small to rank methods.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from torch.nn.functional import cross_entropy

from sas.backbones.loading import load_backbone
from sas.data.classes import LabelSpace
from sas.data.dataset import get_views, sample_few_shot
from sas.data.loading import load_dataset
from sas.evaluation.classifier import Classifier
from sas.methods.registry import METHODS, get_method_class
from sas.pipeline.recipes import resolve_config
from sas.training.trainer import train_method

# Written by a language model from the class names.
ATTRIBUTES = {
    "Annual Crop Land": ("rectangular fields", "bare soil"),
    "Herbaceous Vegetation Land": ("wild shrubs", "rough hills"),
    "Pasture Land": ("green grass", "hedges"),
}
SHOTS_PER_CLASS = 8
TEST_IMAGES_PER_CLASS = 20
REDUCED_SCHEDULE = {"batch_size": 4, "max_steps": 24}


def select_classes(dataset):
    """Return the label space of the classes in `ATTRIBUTES`, and their relabeled training and test samples."""
    label_map = {dataset.classes.names.index(name): label for label, name in enumerate(ATTRIBUTES)}
    class_infos = tuple(
        replace(dataset.classes[original_label], attributes=attributes, trained_index=label)
        for (original_label, label), attributes in zip(label_map.items(), ATTRIBUTES.values(), strict=True)
    )

    def relabel_samples(samples):
        return [replace(sample, label=label_map[sample.label]) for sample in samples if sample.label in label_map]

    return LabelSpace(class_infos), relabel_samples(dataset.train), relabel_samples(dataset.test)


def measure_method(method_name, backbone, classes, shots, test_samples, seed, train_overrides):
    """Train and evaluate one method, and return its table row."""
    config = resolve_config({"method": method_name, "train": {"views": 1, **train_overrides}}, "", len(shots))
    method_class = get_method_class(method_name)
    torch.manual_seed(seed)
    method = method_class(backbone, classes, method_class.Options(**config.options))
    losses = [step["classification"] for step in train_method(method, classes, shots, config.train, seed)]
    steps_per_epoch = max(1, len(shots) // config.train.batch_size)
    loss_range = f"{mean(losses[:steps_per_epoch]):.2f} to {mean(losses[-steps_per_epoch:]):.2f}" if losses else ""
    logits = Classifier(method).predict_logits(get_views(test_samples), classes).cpu()
    labels = torch.tensor([sample.label for sample in test_samples])
    accuracy = 100 * (logits.argmax(1) == labels).float().mean()
    return f"| `{method_name}` | {len(losses)} | {loss_range} | {cross_entropy(logits, labels):.2f} | {accuracy:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("eurosat", type=Path, help="the directory that contains split_zhou_EuroSAT.json")
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--reduced", action="store_true", help=f"override the schedule with {REDUCED_SCHEDULE}")
    arguments = parser.parse_args()
    train_overrides = REDUCED_SCHEDULE if arguments.reduced else {}
    classes, train_samples, test_samples = select_classes(load_dataset(arguments.eurosat))
    shots = sample_few_shot(train_samples, SHOTS_PER_CLASS, random.Random(arguments.seed))
    test_samples = sample_few_shot(test_samples, TEST_IMAGES_PER_CLASS, random.Random(0))
    backbone = load_backbone(arguments.backbone)
    print("| Method | Steps | Training loss, first to last epoch | Test loss | Test accuracy |\n|---|---|---|---|---|")
    for method_name in arguments.methods:
        row = measure_method(method_name, backbone, classes, shots, test_samples, arguments.seed, train_overrides)
        print(row, flush=True)


if __name__ == "__main__":
    main()
