"""Measure `classifier=` on fine-tuned timm models, and print the table of docs/results/classifiers.md.

    python -m scripts.classifier_results --waterbirds DIR --pets DIR --backgrounds DIR --out DIR

Datasets, classifiers and runs are kept in --out, so a second call computes only what is missing.
"""

import argparse
import csv
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, mean, mode

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.models import save_for_hf
from torch.nn.functional import cross_entropy

import sas
from sas.data.dataset import group_by_label, sample_few_shot
from sas.data.loading import load_dataset
from sas.data.shortcut_injection import NO_SHORTCUT, inject_shortcut
from sas.data.shortcuts import build_shortcut

# Hub name, prefixes of the fine-tuned parameters besides the head, and their learning rate.
ARCHITECTURES = {
    "resnet18": ("timm/resnet18.a1_in1k", ("layer4.",), 1e-3),
    "vit_tiny": ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", ("blocks.9.", "blocks.10.", "blocks.11."), 2e-4),
}
HEAD_LEARNING_RATE = 3e-3
EPOCH_COUNT = 3
BATCH_SIZE = 16
WATERBIRDS_TRAINING_IMAGES_PER_CLASS = 150
WATERBIRDS_IMAGES_PER_GROUP = {"val": 50, "test": 100}
DATASET_NAMES = ("waterbirds", "background", "caption", "clean")
PET_BREEDS = ("birman", "ragdoll")
SHORTCUT_RATE = 0.95


def write_table(path, classes, train_samples, test_samples):
    """Write a dataset table. Its training rows have no group labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "group"])
        writer.writerows([sample.path, classes[sample.label].name, "train", ""] for sample in train_samples)
        writer.writerows([sample.path, classes[sample.label].name, "test", sample.group] for sample in test_samples)
    return path


def group_by_pair(samples):
    samples_by_pair = defaultdict(list)
    for sample in samples:
        samples_by_pair[sample.label, sample.group].append(sample)
    return samples_by_pair


def build_tables(arguments):
    """Return each dataset's table. Its test rows are from `arguments.split`; its training rows are always the same."""
    split = arguments.split
    directory = arguments.out / "datasets" / split
    waterbirds = load_dataset(arguments.waterbirds)
    rng = random.Random(0)
    train_samples = sample_few_shot(waterbirds.train, WATERBIRDS_TRAINING_IMAGES_PER_CLASS, rng)
    groups = group_by_pair(waterbirds.splits[split]).values()
    test_samples = [sample for samples in groups for sample in rng.sample(samples, WATERBIRDS_IMAGES_PER_GROUP[split])]
    tables = {"waterbirds": write_table(directory / "waterbirds.csv", waterbirds.classes, train_samples, test_samples)}

    pets = load_dataset(arguments.pets)
    train_samples, test_samples = (
        [sample for sample in samples if pets.classes[sample.label].name in PET_BREEDS]
        for samples in (pets.train, pets.splits[split])
    )
    clean_table = write_table(directory / "clean.csv", pets.classes, train_samples, test_samples)
    for kind, patch_directory in (("background", arguments.backgrounds), ("caption", None)):
        tables[kind] = directory / kind / "balanced.csv"
        if not tables[kind].is_file():
            shortcut = build_shortcut(kind, patch_directory)
            if kind == "caption":  # on one class only: two captions that differ only in their word were not learned
                shortcut = replace(shortcut, values=(shortcut.values[0], NO_SHORTCUT))
            inject_shortcut(load_dataset(clean_table), directory / kind, shortcut, SHORTCUT_RATE, 1, None)
    return tables | {"clean": clean_table}


def fine_tune_classifier(architecture, table, output_directory):
    """Fine-tune the last stage and a new head on the table's training rows, unless `output_directory` has a model."""
    if (output_directory / "config.json").is_file():
        return output_directory
    hub_name, trained_prefixes, learning_rate = ARCHITECTURES[architecture]
    dataset = load_dataset(table)
    torch.manual_seed(0)
    # Evaluation mode keeps the pretrained batch normalization statistics.
    model = timm.create_model(f"hf-hub:{hub_name}", pretrained=True, num_classes=len(dataset.classes)).eval()
    body_parameters = [parameter for name, parameter in model.named_parameters() if name.startswith(trained_prefixes)]
    head_parameters = list(model.get_classifier().parameters())
    model.requires_grad_(False)
    for parameter in body_parameters + head_parameters:
        parameter.requires_grad_(True)
    transform = create_transform(**resolve_model_data_config(model))
    pixels = torch.stack([transform(sample.view.load()) for sample in dataset.train])
    labels = torch.tensor([sample.label for sample in dataset.train])
    batches = [batch for _ in range(EPOCH_COUNT) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW([{"params": body_parameters}, {"params": head_parameters}])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [learning_rate, HEAD_LEARNING_RATE], len(batches))
    for batch in batches:
        cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    save_for_hf(model, output_directory, {"label_names": dataset.classes.names}, safe_serialization=True)
    return output_directory


def measure_accuracies(run_directory, variant, samples, classes, aligned_pairs):
    """Return the worst-group, overall and training-distribution accuracy, in percent.

    Without groups, each class is a group. The training distribution has equal classes, in which `SHORTCUT_RATE` of the
    images belong to `aligned_pairs`.
    """
    predictions = sas.load_model(run_directory, variant).predict([sample.path for sample in samples])
    is_correct = {
        sample: prediction["id"] == classes[sample.label].id
        for sample, prediction in zip(samples, predictions, strict=True)
    }
    accuracies = {pair: mean(map(is_correct.get, group)) for pair, group in group_by_pair(samples).items()}
    weights = [SHORTCUT_RATE if pair in aligned_pairs else 1 - SHORTCUT_RATE for pair in accuracies]
    return 100 * min(accuracies.values()), 100 * mean(is_correct.values()), 100 * fmean(accuracies.values(), weights)


def measure_cell(dataset_name, table, aligned_groups, architecture, arguments):
    """Refit one classifier with each seed's shots, and return a Markdown row."""
    cell_name = f"{dataset_name}-{architecture}"
    classifier = fine_tune_classifier(architecture, table, arguments.out / "classifiers" / cell_name)
    dataset = load_dataset(table)
    aligned_pairs = {(label, aligned_groups.get(name)) for label, name in enumerate(dataset.classes.names)}
    shielded_results = []
    for seed in arguments.seeds:
        run_directory = arguments.out / "runs" / arguments.split / f"{cell_name}-{seed}"
        # The refit depends on neither the probe nor the evaluation stage, which would take most of the time.
        sas.run(table, run_directory, classifier=classifier, seed=seed, last_stage="train", probe={"skip": True})
        shielded_results.append(
            measure_accuracies(run_directory, "shielded", dataset.test, dataset.classes, aligned_pairs)
        )
    baseline_results = measure_accuracies(run_directory, "baseline", dataset.test, dataset.classes, aligned_pairs)
    cells = [dataset_name, architecture, str(len(dataset.test))]
    for baseline, values in zip(baseline_results, zip(*shielded_results, strict=True), strict=True):
        cells.append(
            f"{baseline:.1f} → {', '.join(f'{value:.1f}' for value in values)} ({mean(values) - baseline:+.1f})"
        )
    return f"| {' | '.join(cells)} |"


def find_aligned_groups(dataset):
    """Return each class name's most frequent group in the training split."""
    return {
        dataset.classes[label].name: mode(sample.group for sample in samples)
        for label, samples in group_by_label(dataset.train).items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--waterbirds", type=Path, required=True, help="the directory that contains metadata.csv")
    parser.add_argument("--pets", type=Path, required=True, help="oxford_pets in the CoOp layout")
    parser.add_argument("--backgrounds", type=Path, required=True, help="two directories of scenes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    arguments = parser.parse_args()
    tables = build_tables(arguments)
    print("| Dataset | Classifier | Images | Worst group | Accuracy | Training distribution |")
    print("|---" * 6 + "|")
    for name in arguments.datasets:
        # The Waterbirds table omits the training groups. They are read only to weight the last column.
        aligned_groups = find_aligned_groups(
            load_dataset(arguments.waterbirds if name == "waterbirds" else tables[name])
        )
        for architecture in ARCHITECTURES:
            print(measure_cell(name, tables[name], aligned_groups, architecture, arguments), flush=True)


if __name__ == "__main__":
    main()
