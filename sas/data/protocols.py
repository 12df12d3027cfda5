"""Evaluation protocols: which samples a run trains on, and which it is evaluated on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sas.config import RunConfig
from sas.data.checks import has_published_counts
from sas.data.classes import LabelSpace
from sas.data.dataset import Dataset, Origin, Sample, SampleRecords, Split, sample_few_shot
from sas.data.groups import Pair, get_pairs, limit_per_class
from sas.data.images import check_images
from sas.data.loading import ensure_train_test_split, load_dataset
from sas.data.overlap import exclude_overlap
from sas.errors import SasError
from sas.utils.files import hash_file

CONTENT_HASH_LENGTH = 16
MAX_VALIDATION_SHOT_COUNT = 4
MIN_BASE_TO_NEW_CLASS_COUNT = 4


@dataclass(frozen=True)
class TrainingData:
    """The only data that probing, pseudo categories and training can access. It contains no test sample."""

    classes: LabelSpace
    shots: tuple[Sample, ...]
    validation: tuple[Sample, ...]


@dataclass(frozen=True)
class EvaluationSplit:
    """Evaluated samples and the label space in which they are classified."""

    classes: LabelSpace
    samples: tuple[Sample, ...]
    origin: Origin
    dataset_pairs: frozenset[Pair]  # the (label, group) pairs of `classes` in any split of the dataset


@dataclass(frozen=True, kw_only=True)
class Task:
    """The training data and evaluation splits of one run.

    Attributes:
        dataset: The source dataset, with a test split.
        training: The shots and validation shots.
        splits: The evaluation splits by identifier. The first has the trained classes.
        full_train_samples: The training split before few-shot sampling, whose group sizes weight `train_weighted`.
        targets: The transfer targets.
        is_published: Whether every dataset is a benchmark with its published counts.
        excluded_validation: Validation shots that were removed because they overlap the evaluated samples.
    """

    dataset: Dataset
    training: TrainingData
    splits: dict[str, EvaluationSplit]
    full_train_samples: tuple[Sample, ...]
    targets: tuple[Dataset, ...] = ()
    is_published: bool = False
    excluded_validation: tuple[Sample, ...] = ()

    @property
    def in_domain_split(self) -> EvaluationSplit:
        return next(iter(self.splits.values()))

    @property
    def has_unnamed_classes(self) -> bool:
        """Whether a trained class's name is only a number or a code, which makes zero-shot scores meaningless."""
        return any(class_info.id in self.dataset.unnamed_class_ids for class_info in self.training.classes)

    @property
    def test_paths(self) -> list[Path]:
        return [sample.path for split in self.splits.values() for sample in split.samples]

    @property
    def paths(self) -> list[Path]:
        """Every image that the run reads."""
        return [*(sample.path for sample in self.training.shots + self.training.validation), *self.test_paths]

    @cached_property
    def sample_records(self) -> dict[str, SampleRecords]:
        """The records of every labeled image that the run uses, under the keys of `inputs.json`."""
        if not all(path.is_file() for path in self.paths):
            check_images(self.paths)

        def build_records(samples: Sequence[Sample], classes: LabelSpace) -> SampleRecords:
            return [
                [
                    self.dataset.get_relative_path(sample.path),
                    classes[sample.label].id,
                    hash_file(sample.path)[:CONTENT_HASH_LENGTH],
                ]
                for sample in samples
            ]

        return {
            "shots": build_records(self.training.shots, self.training.classes),
            "validation_shots": build_records(self.training.validation, self.training.classes),
            **{f"test:{name}": build_records(split.samples, split.classes) for name, split in self.splits.items()},
        }


def build_task(dataset: Dataset, config: RunConfig, selects_on_validation: bool) -> Task:
    """Sample the shots and build the evaluation splits of `config.protocol`.

    Args:
        dataset: The dataset as loaded, with or without a test split.
        config: The run configuration.
        selects_on_validation: Whether the method selects hyperparameters on the validation shots. If so, those that
            overlap the evaluated samples are removed.
    """
    supplied_validation = dataset.validation
    targets = [load_dataset(path, config.data if config.data.apply_to_targets else None) for path in config.targets]
    is_published = all(map(has_published_counts, [dataset, *targets]))
    dataset = ensure_train_test_split(_apply_template(dataset, config.template))
    if config.evaluation.split == "val":
        if not supplied_validation:
            raise SasError(
                f"evaluation.split is val, but {dataset.name} has no validation split. "
                "Add one, or set evaluation.split=test."
            )
        evaluated = _build_split(dataset, dataset.classes, supplied_validation, "val", config)
        validation: tuple[Sample, ...] = ()
    else:
        evaluated = _build_split(dataset, dataset.classes, dataset.test, dataset.test_origin, config)
        validation = dataset.validation

    shots = dataset.train
    if config.shots != "all":
        # As in CoOp, one generator samples the shots and then the validation shots, before the classes are halved.
        rng = random.Random(config.seed)
        shots = sample_few_shot(shots, config.shots, rng)
        validation = sample_few_shot(validation, min(config.shots, MAX_VALIDATION_SHOT_COUNT), rng)

    training = TrainingData(dataset.classes, shots, validation)
    if config.protocol == "base_to_new":
        task = _build_base_to_new_task(dataset, training, evaluated)
    else:
        splits: dict[str, EvaluationSplit] = {"source" if config.targets else config.evaluation.split: evaluated}
        for target in targets:
            if target.name in splits:
                raise SasError(f"targets contains two datasets named {target.name}. Remove or rename one.")
            splits[target.name] = _build_target_split(target, dataset.classes, config)
        task = Task(dataset=dataset, training=training, splits=splits, full_train_samples=dataset.train)
    task = replace(task, targets=tuple(targets), is_published=is_published)
    return _exclude_leaked_validation(task) if selects_on_validation else task


def _apply_template(dataset: Dataset, template: str | None) -> Dataset:
    if template is None:
        return dataset
    classes = LabelSpace(tuple(replace(class_info, template=template) for class_info in dataset.classes))
    return replace(dataset, classes=classes)


def _build_split(
    dataset: Dataset, classes: LabelSpace, samples: tuple[Sample, ...], origin: Origin, config: RunConfig
) -> EvaluationSplit:
    """Build an evaluation split with at most `evaluation.images` samples per class, the same for every seed."""
    if config.evaluation.images:
        samples = limit_per_class(samples, config.evaluation.images)
    return EvaluationSplit(classes, samples, origin, get_pairs(*dataset.splits.values()))


def _build_target_split(target: Dataset, trained_classes: LabelSpace, config: RunConfig) -> EvaluationSplit:
    """Build the split of a transfer target. A class counts as trained if both its id and its name agree."""
    trained_indices = {(class_info.id, class_info.name): class_info.trained_index for class_info in trained_classes}
    class_infos = tuple(
        replace(class_info, trained_index=trained_indices.get((class_info.id, class_info.name)))
        for class_info in target.classes
    )
    origin: Origin = "test" if target.test else "val" if target.validation else "train"
    classes = LabelSpace(class_infos, source_domain=False)
    return _build_split(target, classes, target.splits[Split(origin)], origin, config)


def _build_base_to_new_task(dataset: Dataset, training: TrainingData, evaluated: EvaluationSplit) -> Task:
    """Train on the first half of the classes, and evaluate each half in its own label space."""
    class_count = len(dataset.classes)
    if class_count < MIN_BASE_TO_NEW_CLASS_COUNT:
        raise SasError(
            f"protocol=base_to_new requires at least {MIN_BASE_TO_NEW_CLASS_COUNT} classes, "
            f"but {dataset.name} has {class_count}. Use protocol=few_shot."
        )
    base_labels = range(math.ceil(class_count / 2))
    new_labels = range(base_labels.stop, class_count)

    def select_split(classes: LabelSpace, labels: range) -> EvaluationSplit:
        pairs = frozenset((label - labels.start, group) for label, group in evaluated.dataset_pairs if label in labels)
        return EvaluationSplit(classes, _select_labels(evaluated.samples, labels), evaluated.origin, pairs)

    base_classes = LabelSpace(tuple(dataset.classes[label] for label in base_labels))
    new_classes = LabelSpace(tuple(replace(dataset.classes[label], trained_index=None) for label in new_labels))
    splits = {"base": select_split(base_classes, base_labels), "new": select_split(new_classes, new_labels)}
    for name, split in splits.items():
        if not split.samples:
            raise SasError(
                f"The {name} classes of {dataset.name} have no held-out images. Add some, or use protocol=few_shot."
            )
    base_training = TrainingData(
        base_classes, _select_labels(training.shots, base_labels), _select_labels(training.validation, base_labels)
    )
    full_train_samples = _select_labels(dataset.train, base_labels)
    return Task(dataset=dataset, training=base_training, splits=splits, full_train_samples=full_train_samples)


def _select_labels(samples: Sequence[Sample], labels: range) -> tuple[Sample, ...]:
    """Return the samples whose label is in `labels`, relabeled to start at 0."""
    return tuple(replace(sample, label=sample.label - labels.start) for sample in samples if sample.label in labels)


def _exclude_leaked_validation(task: Task) -> Task:
    """Remove the validation shots that duplicate an evaluated image or share its subject."""
    validation = task.training.validation
    retained = exclude_overlap(validation, [split.samples for split in task.splits.values()])
    retained_paths = {sample.path for sample in retained}
    excluded = tuple(sample for sample in validation if sample.path not in retained_paths)
    return replace(task, training=replace(task.training, validation=retained), excluded_validation=excluded)
