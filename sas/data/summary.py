"""A description of how a dataset was interpreted, for `sas data check` and the start of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sas.data.classes import LabelSpace
from sas.data.dataset import Dataset, Sample
from sas.data.splits import TEST_FRACTION
from sas.errors import format_truncated_list
from sas.utils.progress import logger

MAX_LISTED_GROUP_COUNT = 20
MAX_LOGGED_CLASS_COUNT = 10


def summarize_dataset(dataset: Dataset, max_class_count: int) -> list[str]:
    """Return lines that give the format, the splits, the first classes with their prompts, groups and skipped files."""
    report = dataset.report
    splits = {title: samples for title, samples in dataset.titled_splits.items() if samples}
    lines = [f"Read as: {report.description}", *report.details, f"Splits: {_describe_splits(dataset)}"]
    label_counts = {title: Counter(sample.label for sample in samples) for title, samples in splits.items()}
    for label, class_info in enumerate(dataset.classes.categories[:max_class_count]):
        lines.append(f'Class {class_info.id}: "{class_info.prompt}" ({_format_counts(label_counts, label)})')
    if len(dataset.classes) > max_class_count:
        lines.append(f"and {len(dataset.classes) - max_class_count} more classes")
    group_counts = {title: Counter(sample.group for sample in samples) for title, samples in splits.items()}
    groups = sorted({group for counts in group_counts.values() for group in counts if group is not None})
    lines += [f"Group {group}: {_format_counts(group_counts, group)}" for group in groups[:MAX_LISTED_GROUP_COUNT]]
    if len(groups) > MAX_LISTED_GROUP_COUNT:
        lines.append(f"and {len(groups) - MAX_LISTED_GROUP_COUNT} more groups")
    if groups and any(None in counts for counts in group_counts.values()):
        lines.append(f"Unknown group: {_format_counts(group_counts, None)}")
    return [*lines, f"Skipped: {report.describe_skipped() or 'nothing'}"]


def log_dataset_summary(dataset: Dataset) -> None:
    """Log the size of each split, and the summary with the first few classes."""
    sizes = ", ".join(f"{len(samples)} {title}" for title, samples in dataset.titled_splits.items() if samples)
    title = f"{dataset.name}: {len(dataset.classes)} classes; {sizes} images"
    logger.info("\n  ".join([title, *summarize_dataset(dataset, MAX_LOGGED_CLASS_COUNT)]))


def describe_untested_classes(samples: Sequence[Sample], classes: LabelSpace, noun: str) -> list[str]:
    """Return a warning if a class has none of the evaluated `samples`, which `noun` names."""
    evaluated_labels = {sample.label for sample in samples}
    names = [class_info.name for label, class_info in enumerate(classes) if label not in evaluated_labels]
    if not names:
        return []
    return [f"{len(names)} classes have no {noun} and are not tested: {format_truncated_list(names, 10)}."]


def _describe_splits(dataset: Dataset) -> str:
    description = f"from {dataset.report.split_source}" if dataset.report.split_source else "none supplied"
    if dataset.test_origin == "val" or (dataset.validation and not dataset.test):
        return f"{description}; the validation images are evaluated"
    if dataset.test_origin == "holdout" or not dataset.test:
        return f"{description}; {TEST_FRACTION:.0%} of each class and group is held out for testing, by content hash"
    return description


def _format_counts[Key](counts_by_split: Mapping[str, Counter[Key]], key: Key) -> str:
    return ", ".join(f"{counts[key]} {title}" for title, counts in counts_by_split.items())
