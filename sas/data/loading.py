"""Loading a dataset of any supported format, and completing its splits."""

from dataclasses import replace
from pathlib import Path

from sas.config import DataConfig
from sas.data import huggingface
from sas.data.benchmarks.registry import BENCHMARKS, detect_benchmark, locate_benchmark
from sas.data.class_directories import read_class_directories
from sas.data.class_names import is_identifier, read_class_names
from sas.data.classes import LabelSpace
from sas.data.dataset import Dataset, LoadingReport
from sas.data.images import check_images
from sas.data.label_checks import check_spelling, describe_multi_label_ids
from sas.data.listing import ListedFile, walk_directory
from sas.data.metadata_tables import read_metadata_tables
from sas.data.splits import split_train_test
from sas.data.table_files import read_table
from sas.data.tables import TableSource, get_required_columns, read_tables
from sas.errors import SasError, format_truncated_list


def load_dataset(path: Path, config: DataConfig | None = None) -> Dataset:
    """Load a benchmark, a directory, a table or a Hugging Face dataset. No image is decoded.

    Args:
        path: A file, a directory, or a hub name such as `hf:owner/name`.
        config: The `data.*` settings.

    Returns:
        The dataset with its supplied splits. Its `report` says how it was interpreted.
    """
    path = locate_benchmark(path)
    spec = detect_benchmark(path)
    if not (spec or path.exists() or huggingface.is_hub_name(path)):
        raise SasError(
            f"{path} does not exist. Give a directory of class directories, a table, a benchmark directory, "
            "or a Hugging Face dataset as hf:OWNER/NAME."
        )
    path = path.resolve() if path.is_dir() else path.absolute()
    config = _resolve_paths(config or DataConfig(), path if path.is_dir() else path.parent)
    if spec:
        _check_no_table_settings(path, config)
        report = LoadingReport(description=f"the {spec.name} benchmark", split_source="the benchmark's definition")
        dataset = replace(spec.read(path, spec), report=report)
    else:
        dataset = _read_dataset(path, config)
    _check_class_count(dataset)
    if not spec:
        class_ids = [class_info.id for class_info in dataset.classes]
        check_spelling(class_ids, "classes", path)
        groups = {sample.group for samples in dataset.splits.values() for sample in samples if sample.group}
        check_spelling(groups, "groups", path)
        dataset.report.warnings += describe_multi_label_ids(class_ids)
    if config.class_names:
        return _apply_class_names(dataset, config.class_names)
    return dataset if spec else _mark_unnamed_classes(dataset)


def ensure_train_test_split(dataset: Dataset) -> Dataset:
    """Check that every class has training samples, and derive a test split if there is none."""
    if not dataset.train:
        raise SasError(
            f"{dataset.name} has no training images. Add some, or test on it: protocol=transfer targets=[PATH]."
        )
    trained_labels = {sample.label for sample in dataset.train}
    if missing_ids := [info.id for label, info in enumerate(dataset.classes) if label not in trained_labels]:
        raise SasError(
            f"These classes have no training images: {format_truncated_list(missing_ids)}. "
            "Add some, or spell each class the same way in every split."
        )
    if dataset.test:
        return dataset
    if dataset.validation:  # it becomes the test split, so nothing may be selected on it
        return replace(dataset, validation=(), test=dataset.validation, test_origin="val")
    check_images(sample.path for sample in dataset.train)
    train, test = split_train_test(dataset.train)
    if not test:
        raise SasError(f"{dataset.name} has too few different images to hold any out for testing. Add more.")
    return replace(dataset, train=train, test=test, test_origin="holdout")


def _read_dataset(path: Path, config: DataConfig) -> Dataset:
    """Dispatch on the format of a dataset that is not a benchmark."""
    report = LoadingReport()
    if huggingface.is_hub_name(path):
        return huggingface.read_hub_dataset(path, config, report)
    if path.is_dir():
        return _read_directory(path, config, report)
    if huggingface.is_shard(path):
        return huggingface.read_shards(path, [ListedFile((path.name,), path)], config, report)
    report.description = "a table"
    return read_tables(path.stem, path, [TableSource(read_table(path, get_required_columns(config)))], config, report)


def _read_directory(root: Path, config: DataConfig, report: LoadingReport) -> Dataset:
    if names := [spec.directory_name for spec in BENCHMARKS if spec.has_marker(root / spec.directory_name)]:
        raise SasError(
            f"{root} holds whole datasets ({format_truncated_list(names)}). Give one, such as {root / names[0]}."
        )
    if huggingface.is_saved_dataset(root):
        return huggingface.read_saved_dataset(root, config, report)
    files = list(walk_directory(root, report.skipped_counts))
    image_directories = {file.parts[:-1] for file in files if file.is_image}
    # A repository of shards may have one directory of preview images.
    if len(image_directories) < 2 and any(huggingface.is_shard(file.path) for file in files):
        return huggingface.read_shards(root, files, config, report)
    if config.layout == "auto" and (dataset := read_metadata_tables(root, files, config, report)):
        return dataset
    _check_no_table_settings(root, config)
    return read_class_directories(root, files, config, report)


def _resolve_paths(config: DataConfig, dataset_directory: Path) -> DataConfig:
    """Make the settings' paths absolute. One that the working directory lacks is relative to `dataset_directory`."""
    paths = {}
    for key, is_valid in (("class_names", Path.is_file), ("image_directory", Path.is_dir)):
        if value := getattr(config, key):
            path = next(filter(is_valid, (value.expanduser(), dataset_directory / value)), None)
            if path is None:
                raise SasError(f"data.{key} is {value}, which is neither at that path nor in {dataset_directory}.")
            paths[key] = path.absolute()
    return config.model_copy(update=paths)


def _check_no_table_settings(path: Path, config: DataConfig) -> None:
    if config.has_table_settings:
        raise SasError(
            f"data.image_directory and the data.*_column settings apply to tables, but {path} is read from its "
            "directory structure. Give the table as DATA, or remove those settings."
        )


def _check_class_count(dataset: Dataset) -> None:
    if len(dataset.classes) < 2:
        content = f"only the class '{dataset.classes[0].name}'" if len(dataset.classes) else "no labeled images"
        skipped_files = f" Skipped: {dataset.report.describe_skipped()}." if dataset.report.skipped_counts else ""
        raise SasError(
            f"{dataset.source} has {content}, and a classifier needs at least two classes.{skipped_files} "
            "Give a directory with one subdirectory of images per class, or a table with two or more labels."
        )


def _apply_class_names(dataset: Dataset, path: Path) -> Dataset:
    names = read_class_names(path, [class_info.id for class_info in dataset.classes])
    class_infos = (replace(class_info, name=name) for class_info, name in zip(dataset.classes, names, strict=True))
    dataset.report.add_detail(f"Class names: {path}")
    return replace(dataset, classes=LabelSpace(tuple(class_infos)))


def _mark_unnamed_classes(dataset: Dataset) -> Dataset:
    """Record and warn about the classes whose name is a number or a code."""
    unnamed_classes = [class_info for class_info in dataset.classes if is_identifier(class_info.name)]
    if unnamed_classes:
        dataset.report.warnings.append(
            f"{len(unnamed_classes)} class names are only digits or identifiers, as in the prompt "
            f'"{unnamed_classes[0].prompt}", so zero-shot scores are unreliable and the shield does not use them. '
            "Name the classes with data.class_names=FILE, or for a table with data.name_column=COLUMN."
        )
    return replace(dataset, unnamed_class_ids=frozenset(class_info.id for class_info in unnamed_classes))
