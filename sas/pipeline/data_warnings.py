"""The facts about a run's data that a reader of its results must know."""

from collections import Counter

from sas.backbones.preprocessing import Preprocessing
from sas.config import RunConfig
from sas.data.dataset import SPLIT_TITLES, Sample
from sas.data.groups import describe_sample_coverage
from sas.data.image_inspection import describe_center_crop, describe_issues, inspect_images
from sas.data.overlap import describe_copies, describe_shared_subjects
from sas.data.protocols import Task
from sas.data.summary import describe_untested_classes
from sas.errors import format_truncated_list
from sas.methods.registry import get_method_class

MAX_FULLY_COMPARED_SPLIT_SIZE = 2000  # in a larger split, only the images that the run uses are searched for copies
MAX_LISTED_CLASS_COUNT = 10


def collect_data_warnings(task: Task, config: RunConfig, compare_pixels: bool = False) -> list[str]:
    """Describe small classes, overlap between splits, and what the evaluation omits.

    Args:
        task: The run's shots and evaluation splits.
        config: The run's settings.
        compare_pixels: Whether to decode the images to find resized copies, in addition to identical files.
    """
    warnings = [
        f"{dataset.name}: {text}" for dataset in (task.dataset, *task.targets) for text in dataset.report.warnings
    ]
    warnings += _describe_small_classes(task, config)
    warnings += [f"{task.dataset.name}: {warning}" for warning in _describe_overlap(task, config, compare_pixels)]
    warnings += _describe_evaluation(task, config)
    if "new" in task.splits and get_method_class(config.method).uses_unseen_class_names(config.options):
        warnings.append("The method saw the names of the new classes in training, as its published recipe does.")
    if config.classifier is not None and task.in_domain_split.origin == "holdout":
        warnings.append(
            f"{task.dataset.name} has no test split, so the test images were held out from the same directory. "
            "If the classifier was trained on them, its accuracy is overestimated."
        )
    return warnings


def collect_image_warnings(task: Task, preprocessing: Preprocessing) -> list[str]:
    """Describe the run's images that are truncated, decode to little content, or lose much to a center crop."""
    inspections = inspect_images(task.paths, decode_all=False)
    warnings = list(describe_issues(inspections).values())
    return warnings + describe_center_crop(inspections) if preprocessing.short_side else warnings


def _describe_small_classes(task: Task, config: RunConfig) -> list[str]:
    shot_counts = Counter(shot.label for shot in task.training.shots)
    small_classes = [
        f"{task.training.classes[label].name} ({count})"
        for label, count in shot_counts.items()
        if config.shots != "all" and count < config.shots
    ]
    if not small_classes:
        return []
    class_list = format_truncated_list(small_classes, MAX_LISTED_CLASS_COUNT)
    return [f"These classes have fewer than {config.shots} training images: {class_list}."]


def _describe_evaluation(task: Task, config: RunConfig) -> list[str]:
    """Describe each split's origin and group coverage. A warning names its dataset, since a table lists many."""
    warnings = []
    for name, split in task.splits.items():
        is_target = bool(config.targets) and split is not task.in_domain_split
        dataset_name = name if is_target else task.dataset.name
        if split.origin == "val":
            is_requested = config.evaluation.split == "val" and not is_target
            reason = "evaluation.split=val" if is_requested else "it has no test split"
            warnings.append(f"{dataset_name}: The metrics are measured on validation images ({reason}).")
        elif split.origin == "train":
            warnings.append(f"{dataset_name}: It has no test or validation split, so its only split is evaluated.")
        image_title = f"{SPLIT_TITLES[split.origin]} images"
        coverage_warnings = describe_sample_coverage(split.samples, split.dataset_pairs, split.classes, image_title)
        coverage_warnings += describe_untested_classes(split.samples, split.classes, image_title)
        warnings += [f"{dataset_name}: {warning}" for warning in coverage_warnings]
    return list(dict.fromkeys(warnings))


def _describe_overlap(task: Task, config: RunConfig, compare_pixels: bool) -> list[str]:
    """Describe the copies and the subjects that any two splits share."""
    used_paths = set(task.paths)
    if config.evaluation.split == "val" and compare_pixels:  # the user selects settings on the validation images
        used_paths.update(sample.path for sample in task.dataset.test)

    def select_compared_samples(samples: tuple[Sample, ...]) -> tuple[Sample, ...]:
        if compare_pixels and len(samples) <= MAX_FULLY_COMPARED_SPLIT_SIZE:
            return samples
        return tuple(sample for sample in samples if sample.path in used_paths)

    splits = task.dataset.titled_splits
    targets = {f"target {name}": split.samples for name, split in list(task.splits.items())[1:] if config.targets}
    compared_splits = {title: select_compared_samples(samples) for title, samples in splits.items()}
    warnings = describe_copies(compared_splits | targets, compare_pixels)
    warnings += describe_shared_subjects(splits | targets)
    if excluded_names := [sample.path.name for sample in task.excluded_validation]:
        warnings.append(
            f"{len(excluded_names)} validation shots are copies of evaluated images or share their subject, "
            f"and are excluded from model selection: {format_truncated_list(excluded_names)}."
        )
    return warnings
