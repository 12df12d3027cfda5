"""Helpers for tests of the dataset readers."""

from sas.data.loading import load_dataset
from sas.pipeline.recipes import get_data_config, parse_overrides


def create_files(root, *relative_paths):
    """Create empty files, which suffices because loading a dataset decodes no image."""
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
    return root


def load_with_settings(path, *overrides):
    """Load a dataset with `data.KEY=VALUE` settings, given without the prefix."""
    return load_dataset(path, get_data_config(parse_overrides([f"data.{override}" for override in overrides])))


def list_samples(dataset, split="train"):
    """Return (relative path, class id, group) for each sample of `split`."""
    return [
        (dataset.get_relative_path(sample.path), dataset.classes[sample.label].id, sample.group)
        for sample in dataset.splits[split]
    ]


def count_samples(dataset):
    """Return the sizes of the training, validation and test splits."""
    return tuple(map(len, dataset.splits.values()))
