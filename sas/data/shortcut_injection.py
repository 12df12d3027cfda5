"""Writing a copy of a dataset that contains a known shortcut."""

import csv
import io
import random
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import ImageOps

from sas.data.dataset import SPLIT_TITLES, Dataset, Sample, Split, group_by_label
from sas.data.images import check_images, encode_image, load_image
from sas.data.overlap import describe_copies, describe_shared_subjects
from sas.data.shortcuts import Shortcut
from sas.errors import SasError
from sas.utils.files import derive_seed, write_atomically
from sas.utils.progress import logger, track_progress

MAX_IMAGE_SIDE = 448
NO_SHORTCUT = "none"
TABLE_NAMES = ("balanced", "same", "clean", "swapped")


class _TableRow(NamedTuple):
    path: str
    label: str
    split: str
    group: str
    subject: str


def inject_shortcut(
    dataset: Dataset, output_directory: Path, shortcut: Shortcut, rate: float, seed: int, max_per_class: int | None
) -> list[Path]:
    """Write images that show `shortcut`, and four tables with the same training rows.

    Each class has an aligned shortcut value. Its conflicting value is the aligned value of the next class.

    Args:
        dataset: A dataset with training and test samples.
        output_directory: An empty or nonexistent directory outside the dataset.
        shortcut: The shortcut to apply.
        rate: The fraction of each class's training images that have the aligned value.
        seed: The seed for subsampling and rendering.
        max_per_class: The maximum number of source images per class and split, or None for all.

    Returns:
        The paths of the tables. Their test images appear once with each value (`balanced`), follow `rate` (`same`),
        have no shortcut (`clean`), or have the conflicting value (`swapped`).
    """
    _validate_arguments(dataset, output_directory)
    rng = random.Random(seed)
    train_by_label = _subsample_classes(dataset.train, max_per_class, rng)
    test_by_label = _subsample_classes(dataset.test, max_per_class, rng)
    evaluation_split = Split.VALIDATION if dataset.test_origin == "val" else Split.TEST
    sources = {
        SPLIT_TITLES[Split.TRAIN]: list(chain.from_iterable(train_by_label.values())),
        SPLIT_TITLES[evaluation_split]: list(chain.from_iterable(test_by_label.values())),
    }
    source_paths = [sample.path for samples in sources.values() for sample in samples]
    check_images(source_paths)
    # Injection makes duplicates differ, so a later run could not detect them.
    for message in describe_copies(sources) + describe_shared_subjects(sources):
        logger.warning(message)
    values = shortcut.values[: len(dataset.classes)]

    def write_image(sample: Sample, split: Split, index: int, value: str) -> _TableRow:
        image = ImageOps.contain(load_image(sample.path), (MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        if value != NO_SHORTCUT:
            image_rng = random.Random(derive_seed(seed, split, sample.label, index))
            image = shortcut.apply(image, value, image_rng, held_out=split is Split.TEST)
        output_split = evaluation_split if split is Split.TEST else split
        relative_path = f"{output_split}/{sample.label}-{index}-{[*values, NO_SHORTCUT].index(value)}.jpg"
        write_atomically(output_directory / relative_path, encode_image(image, "JPEG", quality=95))
        return _TableRow(relative_path, dataset.classes[sample.label].name, output_split, value, sample.subject or "")

    tables: dict[str, list[_TableRow]] = {name: [] for name in TABLE_NAMES}
    with track_progress("Injecting the shortcut", len(source_paths)) as advance:
        for label, train_samples in train_by_label.items():
            aligned_value = values[label % len(values)]
            conflicting_value = values[(label + 1) % len(values)]
            for index, sample in enumerate(train_samples):
                value = aligned_value if index < round(rate * len(train_samples)) else conflicting_value
                row = write_image(sample, Split.TRAIN, index, value)
                for rows in tables.values():
                    rows.append(row)
                advance(1)
            test_samples = test_by_label.get(label, [])
            for index, sample in enumerate(test_samples):
                aligned_row = write_image(sample, Split.TEST, index, aligned_value)
                conflicting_row = write_image(sample, Split.TEST, index, conflicting_value)
                tables["balanced"] += [aligned_row, conflicting_row]
                tables["same"].append(aligned_row if index < round(rate * len(test_samples)) else conflicting_row)
                tables["clean"].append(write_image(sample, Split.TEST, index, NO_SHORTCUT))
                tables["swapped"].append(conflicting_row)
                advance(1)
    for name, rows in tables.items():
        write_atomically(output_directory / f"{name}.csv", _format_csv(rows))
    return [output_directory / f"{name}.csv" for name in tables]


def _validate_arguments(dataset: Dataset, output_directory: Path) -> None:
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise SasError(f"--out {output_directory} is not empty. Give a new directory.")
    if dataset.source.is_dir() and output_directory.resolve().is_relative_to(dataset.source):
        raise SasError(
            f"--out {output_directory} is inside the dataset, where it would be read as a class. "
            f"Give a directory outside {dataset.source}."
        )
    if len(set(dataset.classes.names)) < len(dataset.classes):
        raise SasError(
            f"Two classes of {dataset.name} have the same name, and the output tables identify classes by name. "
            "Rename or remove one."
        )


def _subsample_classes(samples: Sequence[Sample], max_count: int | None, rng: random.Random) -> dict[int, list[Sample]]:
    """Return at most `max_count` shuffled samples per label."""
    return {
        label: rng.sample(class_samples, min(len(class_samples), max_count or len(class_samples)))
        for label, class_samples in sorted(group_by_label(samples).items())
    }


def _format_csv(rows: Sequence[_TableRow]) -> str:
    """Serialize `rows`, without the subject column if it is empty."""
    header = _TableRow._fields if any(row.subject for row in rows) else _TableRow._fields[:-1]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([header, *(row[: len(header)] for row in rows)])
    return buffer.getvalue()
