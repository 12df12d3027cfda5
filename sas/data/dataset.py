"""Datasets of labeled images, and few-shot sampling."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from sas.data.classes import LabelSpace
from sas.data.images import View

# The source of evaluated samples: a supplied split, or the automatic holdout from the training split.
Origin = Literal["test", "val", "train", "holdout"]
SPLIT_TITLES: dict[str, str] = {"train": "training", "val": "validation", "test": "test", "holdout": "test"}
SampleRecords = list[list[str]]  # per sample: its relative path, its class id and a prefix of its content hash


class Split(StrEnum):
    """A dataset split. Files store either its value or its integer `code`."""

    TRAIN = "train"
    VALIDATION = "val"
    TEST = "test"

    @property
    def code(self) -> int:
        """0 for training, 1 for validation and 2 for test, as in Waterbirds and CelebA."""
        return list(Split).index(self)


# The lowercase names that users may write for each split.
SPLIT_BY_NAME: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
SPLIT_BY_CODE: dict[str, Split] = {str(split.code): split for split in Split}


@dataclass(frozen=True, slots=True)
class Sample:
    """A labeled image.

    Attributes:
        path: The image file.
        label: The class index in the dataset's label space.
        group: The value of a spurious attribute, or None if unknown. No method trains on it.
        subject: An identity, such as a patient. The automatic split keeps a subject's images together.
        row_index: The position among the rows of the source table, or 0.
    """

    path: Path
    label: int
    group: str | None = None
    _: KW_ONLY
    subject: str | None = None
    row_index: int = field(default=0, compare=False)

    @property
    def view(self) -> View:
        return View(self.path)


@dataclass(kw_only=True)
class LoadingReport:
    """How a reader interpreted a dataset. The reader fills it in.

    Attributes:
        description: The format, such as "class directories".
        details: Further lines for the summary, such as the role of each column.
        split_source: What defines the supplied splits, or "" if there are none.
        warnings: Facts that a reader of the results must know.
        skipped_counts: The number of files that are not samples, by extension or kind.
    """

    description: str = ""
    details: list[str] = field(default_factory=list)
    split_source: str = ""
    warnings: list[str] = field(default_factory=list)
    skipped_counts: Counter[str] = field(default_factory=Counter)

    def add_detail(self, line: str) -> None:
        """Append `line` to `details` unless it is already there."""
        if line not in self.details:
            self.details.append(line)

    def describe_skipped(self) -> str:
        """Format `skipped_counts`, as in "12 .txt, 3 hidden files"."""
        return ", ".join(f"{count} {kind}" for kind, count in self.skipped_counts.most_common())


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A label space and the samples of each split.

    Attributes:
        source: The directory, file or hub name that it was read from.
        test_origin: The source of `test`, which `ensure_train_test_split` may derive from another split.
        image_root: The directory of images that were extracted from `source`, if any.
        unnamed_class_ids: The classes whose name is only a number or a code.
        report: How `source` was interpreted.
    """

    name: str
    source: Path
    classes: LabelSpace
    train: tuple[Sample, ...] = ()
    validation: tuple[Sample, ...] = ()
    test: tuple[Sample, ...] = ()
    test_origin: Origin = "test"
    image_root: Path | None = None
    unnamed_class_ids: frozenset[str] = frozenset()
    report: LoadingReport = field(default_factory=LoadingReport, compare=False)

    @classmethod
    def from_samples(
        cls,
        name: str,
        source: Path,
        classes: LabelSpace,
        samples: Iterable[tuple[Split, Sample]],
        report: LoadingReport | None = None,
    ) -> Dataset:
        """Build a dataset from (split, sample) pairs, preserving their order within each split."""
        samples_by_split: dict[Split, list[Sample]] = {split: [] for split in Split}
        for split, sample in samples:
            samples_by_split[split].append(sample)
        train, validation, test = map(tuple, samples_by_split.values())
        return cls(
            name=name,
            source=source,
            classes=classes,
            train=train,
            validation=validation,
            test=test,
            report=report or LoadingReport(),
        )

    @property
    def root(self) -> Path:
        """The directory to which stored image paths are relative."""
        return self.image_root or (self.source if self.source.is_dir() else self.source.parent)

    @property
    def splits(self) -> dict[Split, tuple[Sample, ...]]:
        return {Split.TRAIN: self.train, Split.VALIDATION: self.validation, Split.TEST: self.test}

    @property
    def titled_splits(self) -> dict[str, tuple[Sample, ...]]:
        """The splits by their titles in messages. Validation samples that replace a test split keep their title."""
        return {"training": self.train, "validation": self.validation} | {SPLIT_TITLES[self.test_origin]: self.test}

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to `root`, with forward slashes."""
        return Path(os.path.relpath(path, self.root)).as_posix()


def get_views(samples: Iterable[Sample]) -> list[View]:
    """Return the uncropped view of each sample."""
    return [sample.view for sample in samples]


def encode_groups(samples: Sequence[Sample]) -> tuple[list[str], list[int]]:
    """Return the sorted group names and each sample's index into them, which is -1 for an unknown group."""
    group_names = sorted({sample.group for sample in samples if sample.group is not None})
    index_by_name = {name: index for index, name in enumerate([None, *group_names], start=-1)}
    return group_names, [index_by_name[sample.group] for sample in samples]


def group_by_label(samples: Iterable[Sample]) -> dict[int, list[Sample]]:
    """Return the samples of each label, with labels in order of first appearance."""
    samples_by_label: dict[int, list[Sample]] = {}
    for sample in samples:
        samples_by_label.setdefault(sample.label, []).append(sample)
    return samples_by_label


def subsample_evenly(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Return at most `max_count` evenly spaced samples. With shots=all, adjacent samples are often similar."""
    stride = max(1, len(samples) // max_count)
    return list(samples[::stride][:max_count])


def sample_few_shot(samples: Sequence[Sample], shot_count: int, rng: random.Random) -> tuple[Sample, ...]:
    """Sample `shot_count` samples per class, in CoOp's order of random draws. A smaller class contributes all."""
    shots: list[Sample] = []
    for class_samples in group_by_label(samples).values():
        shots += rng.sample(class_samples, shot_count) if len(class_samples) >= shot_count else class_samples
    return tuple(shots)
