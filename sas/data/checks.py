"""Dataset validation for `sas data check`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from sas.config import DataConfig
from sas.data.benchmarks.group_robustness import SPAWRIOUS_VARIANTS
from sas.data.benchmarks.registry import BENCHMARKS, detect_benchmark, locate_benchmark
from sas.data.benchmarks.spec import BenchmarkSpec
from sas.data.dataset import SPLIT_TITLES, Dataset
from sas.data.groups import describe_sample_coverage, get_pairs
from sas.data.image_inspection import ImageIssue, describe_issues, inspect_images
from sas.data.loading import ensure_train_test_split, load_dataset
from sas.data.overlap import describe_shared_subjects, find_copies
from sas.data.summary import describe_untested_classes, summarize_dataset
from sas.errors import SasError

DEFAULT_SHOT_COUNT = 16
MAX_LISTED_CLASS_COUNT = 1000
MAX_LISTED_CLASS_COUNT_IN_ROOT = 3  # per benchmark, when a whole data root is checked


@dataclass
class DatasetReport:
    """The result of checking one dataset. A problem stops a run or biases its metrics; a note is informational."""

    title: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)


def check_data(path: Path, quick: bool = False, config: DataConfig | None = None) -> list[DatasetReport]:
    """Check one dataset, or every benchmark in a data root.

    Args:
        path: A dataset, or a directory that contains benchmark directories.
        quick: Check that the files exist, without decoding them.
        config: The `data.*` settings.
    """
    directories = [locate_benchmark(path / spec.directory_name) for spec in BENCHMARKS]
    if not any(directory.is_dir() for directory in directories) or detect_benchmark(path):
        return [_check_dataset(path, quick, config, MAX_LISTED_CLASS_COUNT)]
    reports = []
    for spec, directory in zip(BENCHMARKS, directories, strict=True):
        if directory.is_dir():
            dataset_path = directory / next(iter(SPAWRIOUS_VARIANTS)) if spec.name == "Spawrious" else directory
            reports.append(_check_dataset(dataset_path, quick, config, MAX_LISTED_CLASS_COUNT_IN_ROOT))
        else:
            reports.append(
                DatasetReport(f"{spec.name}: not here. It goes in {directory}, and comes from {spec.source_url}.")
            )
    return reports


def has_published_counts(dataset: Dataset) -> bool:
    """Return whether `dataset` is a benchmark with its published numbers of classes and images."""
    spec = detect_benchmark(dataset.source)
    return spec is not None and not describe_count_differences(dataset, spec)


def describe_count_differences(dataset: Dataset, spec: BenchmarkSpec) -> list[str]:
    """Return one message per class or split count that differs from the published one."""
    actual_counts = {"classes": len(dataset.classes)}
    actual_counts |= {f"{split} images": len(samples) for split, samples in dataset.splits.items()}
    expected_counts = [spec.class_count, *(spec.split_sizes or (None, None, None))]
    return [
        f"It has {count} {noun}, and the published set has {expected_count}."
        for (noun, count), expected_count in zip(actual_counts.items(), expected_counts, strict=True)
        if expected_count is not None and count != expected_count
    ]


def _check_dataset(path: Path, quick: bool, config: DataConfig | None, max_class_count: int) -> DatasetReport:
    try:
        dataset = load_dataset(path, config)
    except SasError as error:
        return DatasetReport(str(path), [str(error)])
    spec = detect_benchmark(dataset.source)
    sizes = ", ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    report = DatasetReport(f"{dataset.name}: {len(dataset.classes)} classes; {sizes}", notes=[*dataset.report.warnings])
    if spec:
        report.problems += describe_count_differences(dataset, spec)
    _check_files(dataset, quick, report)
    _check_class_sizes(dataset, report)
    if dataset.validation and not dataset.test:
        report.notes.append("There is no test split, so a run is evaluated on the validation images.")
    if not (dataset.test or dataset.validation or quick or report.problems):
        try:
            dataset = ensure_train_test_split(dataset)
        except SasError as error:
            report.problems.append(str(error))
    if evaluated_samples := dataset.test or dataset.validation:
        noun = f"{SPLIT_TITLES['test' if dataset.test else 'val']} images"
        report.notes += describe_untested_classes(evaluated_samples, dataset.classes, noun)
        pairs = get_pairs(*dataset.splits.values())
        report.notes += describe_sample_coverage(evaluated_samples, pairs, dataset.classes, noun)
    if spec and report.problems:
        report.notes.append(f"{spec.name} comes from {spec.source_url}.")
    report.summary = summarize_dataset(dataset, max_class_count)
    return report


def _check_files(dataset: Dataset, quick: bool, report: DatasetReport) -> None:
    """Report missing files and shared subjects, and unless `quick`, unreadable or suspect images and copies."""
    splits = dataset.titled_splits
    existing_paths = []
    for sample in dataset.train + dataset.validation + dataset.test:
        if sample.path.is_file():
            existing_paths.append(sample.path)
        else:
            report.problems.append(f"{sample.path} is missing.")
    report.problems += describe_shared_subjects(splits)
    if quick:
        return
    inspections = inspect_images(existing_paths, decode_all=True)
    report.problems += [inspection.error for inspection in inspections.values() if inspection.error]
    for issue, message in describe_issues(inspections).items():
        (report.problems if issue is ImageIssue.UNDERSCALED else report.notes).append(message)
    report.problems += [
        f"The {overlap.second_split} image {splits[overlap.second_split][index].path} is a copy of "
        f"the {overlap.first_split} image {splits[overlap.first_split][original_index].path}."
        for overlap in find_copies(splits)
        for index, original_index in overlap.matches.items()
    ]


def _check_class_sizes(dataset: Dataset, report: DatasetReport) -> None:
    if not dataset.train:  # a test set
        return
    counts = Counter(sample.label for sample in dataset.train)
    for label, class_info in enumerate(dataset.classes):
        if counts[label] < DEFAULT_SHOT_COUNT:
            messages = report.notes if counts[label] else report.problems
            messages.append(f"The class '{class_info.name}' has {counts[label]} training images.")
