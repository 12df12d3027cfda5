"""Datasets that are a directory of class directories, optionally below split and domain directories."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from sas.config import DataConfig
from sas.data.class_names import build_named_classes
from sas.data.dataset import Dataset, LoadingReport, Sample, Split
from sas.data.listing import ListedFile, get_extension_title
from sas.data.masks import find_masks
from sas.data.split_names import SPLITS_HINT, SplitByName, describe_split_names, match_split_names, split_words
from sas.data.table_files import TABLE_SUFFIXES
from sas.errors import SasError, format_truncated_list

IMAGE_DIRECTORY_NAMES = frozenset({"images", "imgs", "img", "jpegimages"})
WRAPPER_DIRECTORY_NAMES = IMAGE_DIRECTORY_NAMES | {"data", "dataset"}
UNLABELED_WORDS = frozenset({"unlabeled", "unlabelled", "pred", "predict", "prediction", "predictions", "inference"})

Files = Sequence[ListedFile]


def read_class_directories(root: Path, files: Files, config: DataConfig, report: LoadingReport) -> Dataset:
    """Read `root/[split/][domain/]class/**/image`.

    Args:
        root: The dataset's directory.
        files: Every file below `root`, from `walk_directory`.
        config: The `data.*` settings.
        report: Receives the description of the layout, the warnings and the skipped files.
    """
    images = _select_images(files, report)
    # An error about the layout suggests these, since they may hold the labels.
    table_names = ["/".join(file.parts) for file in files if file.suffix in TABLE_SUFFIXES]
    table_hint = f" If {format_truncated_list(table_names)} has the labels, give it as DATA." if table_names else ""
    directory, images = _unwrap_directory(root, images)
    images_by_directory = _group_by_directory(images)
    split_by_name = _find_split_directories(directory, images_by_directory, config, table_hint)
    if split_by_name:
        report.skipped_counts.update(get_extension_title(file.path) for file in images if len(file.parts) == 1)
        split_directories = _select_split_directories(directory, images_by_directory, split_by_name, report)
        report.split_source = f"the directories {describe_split_names(split_by_name)}"
    else:
        split_directories = [(Split.TRAIN, directory, images)]

    records = []
    for split, split_directory, split_images in split_directories:
        _check_no_unlabeled_images(split_directory, split_images, table_hint)
        if config.layout == "auto":
            _check_directories_are_classes(split_directory, split_images, table_hint)
        for file in split_images:
            group, class_id = _get_group_and_class_id(file, config)
            records.append((class_id, split, file.path, group))
    class_ids = sorted({class_id for class_id, *_ in records})
    label_by_id = {class_id: label for label, class_id in enumerate(class_ids)}
    samples = (
        (split, Sample(path, label_by_id[class_id], group))
        for class_id, split, path, group in sorted(records, key=lambda record: record[0])
    )
    report.description = "domain and class directories" if config.layout == "domains" else "class directories"
    _warn_about_imageless_directories(files, [path for _, path, _ in split_directories], root, report)
    return Dataset.from_samples(root.name, root, build_named_classes(class_ids), samples, report)


def _select_images(files: Files, report: LoadingReport) -> Files:
    """Return the images that are not masks, and count the other files."""
    images = [file for file in files if file.is_image]
    report.skipped_counts.update(get_extension_title(file.path) for file in files if not file.is_image)
    masks = find_masks(images)
    if masks:
        report.skipped_counts.update(f"{file.suffix} masks" for file in masks)
        mask_names = format_truncated_list(["/".join(file.parts) for file in masks], 3)
        report.warnings.append(f"{len(masks)} files are masks of other images, and are not samples: {mask_names}.")
    mask_set = set(masks)
    return [file for file in images if file not in mask_set] if masks else images


def _group_by_directory(files: Iterable[ListedFile]) -> dict[str, list[ListedFile]]:
    """Return the files of each subdirectory, with `parts` relative to that subdirectory."""
    files_by_directory: dict[str, list[ListedFile]] = {}
    for parts, path in files:
        if len(parts) > 1:
            files_by_directory.setdefault(parts[0], []).append(ListedFile(parts[1:], path))
    return files_by_directory


def _unwrap_directory(directory: Path, images: Files) -> tuple[Path, Files]:
    """Descend through a sole subdirectory such as `train/train/` or `train/images/`, as archives create them."""
    while images and len({file.parts[0] for file in images}) == 1 and len(images[0].parts) > 1:
        name = images[0].parts[0]
        if name.lower() not in WRAPPER_DIRECTORY_NAMES | {directory.name.lower()}:
            break
        directory /= name
        images = _group_by_directory(images)[name]
    return directory, images


def _has_subdirectories(images: Files) -> bool:
    return any(len(file.parts) > 1 for file in images)


def _find_split_directories(
    directory: Path, images_by_directory: dict[str, list[ListedFile]], config: DataConfig, table_hint: str
) -> SplitByName:
    """Return the split of each split directory, or nothing if `directory` has no split level."""
    split_by_name = match_split_names(images_by_directory, config.splits)
    # A class can be named "train", but then it contains images and no class directories.
    if any(_has_subdirectories(images_by_directory[name]) for name in split_by_name):
        return split_by_name
    if len(set(split_by_name.values())) > 1 and config.layout == "auto":
        raise SasError(
            f"{directory} has the split directories {format_truncated_list(list(split_by_name))}, whose images have no "
            f"labels. Move them to SPLIT/CLASS/, or add a metadata.csv with the columns file_name and label to each."
            f"{table_hint} If these directories are classes, set data.layout=classes."
        )
    for name, images in images_by_directory.items():
        if len(set(match_split_names(_group_by_directory(images), config.splits).values())) > 1:
            raise SasError(
                f"{directory / name} has split directories of its own. If it is a dataset, give that directory. "
                "If it is a class, move its images to train/CLASS and test/CLASS, or give a table."
            )
    return {}


def _select_split_directories(
    directory: Path, images_by_directory: dict[str, list[ListedFile]], split_by_name: SplitByName, report: LoadingReport
) -> list[tuple[Split, Path, Files]]:
    """Return the split directories that are read. Unlabeled and unused ones are marked None in `split_by_name`."""
    split_directories = []
    unknown_names = []
    for name, directory_images in images_by_directory.items():
        split = split_by_name.get(name)
        split_directory, images = _unwrap_directory(directory / name, directory_images)
        top_level_names = {file.parts[0].lower() for file in images}
        is_unlabeled = not _has_subdirectories(images) or top_level_names <= UNLABELED_WORDS | {"unknown"}
        if name not in split_by_name and not (is_unlabeled and UNLABELED_WORDS.intersection(split_words(name))):
            unknown_names.append(name)
        elif split is Split.TRAIN or (split and not is_unlabeled):
            split_directories.append((split, split_directory, images))
        else:
            reason = "they have no class directories" if is_unlabeled else "data.splits.unused lists it"
            report.warnings.append(f"The {len(images)} images in {name}/ are unused, because {reason}.")
            report.skipped_counts.update(get_extension_title(file.path) for file in images)
            split_by_name[name] = None
    if unknown_names:
        raise SasError(
            f"{directory} has split directories and also {format_truncated_list(unknown_names)}. "
            f"Assign those with {SPLITS_HINT}, or move them out of the dataset."
        )
    return split_directories


def _check_no_unlabeled_images(directory: Path, images: Files, table_hint: str) -> None:
    if names := [file.parts[0] for file in images if len(file.parts) == 1]:
        raise SasError(
            f"{directory} has images outside any class directory: {format_truncated_list(names)}. Move each to a "
            f"directory named after its class, or give a table with the columns path and label.{table_hint}"
        )


def _check_directories_are_classes(directory: Path, images: Files, table_hint: str) -> None:
    """Raise if the subdirectories of `directory` may be domains, or containers such as `images/`."""
    names = list(dict.fromkeys(file.parts[0] for file in images))
    if container_names := [name for name in names if IMAGE_DIRECTORY_NAMES.intersection(split_words(name)[:1])]:
        raise SasError(
            f"{directory / container_names[0]} would become a class. If it contains the class directories, give it as "
            f"DATA.{table_hint} If it is a class, set data.layout=classes."
        )
    directory_pairs = {file.parts[:2] for file in images if len(file.parts) > 2}
    name_counts = Counter(name.casefold() for _, name in directory_pairs)
    shared_names = sorted(name for name, count in name_counts.items() if count > 1)
    shared_count = sum(len(file.parts) > 2 and name_counts[file.parts[1].casefold()] > 1 for file in images)
    if len(shared_names) > 1 and 2 * shared_count > len(images):
        raise SasError(
            f"The directories in {directory} ({format_truncated_list(names)}) have the same subdirectories "
            f"({format_truncated_list(shared_names)}), so either level could be the classes. Set data.layout=domains "
            "if the subdirectories are the classes, or data.layout=classes if the top-level directories are."
        )


def _get_group_and_class_id(file: ListedFile, config: DataConfig) -> tuple[str | None, str]:
    # macOS stores accents decomposed, which would match neither a tokenizer's vocabulary nor a typed class id.
    names = [unicodedata.normalize("NFC", name) for name in file.parts[:-1][:2]]
    if config.layout != "domains":
        return None, names[0]
    if len(names) < 2:
        raise SasError(f"data.layout=domains requires DOMAIN/CLASS/IMAGE, but {file.path} has no class directory.")
    return names[0], names[1]


def _warn_about_imageless_directories(files: Files, parents: list[Path], root: Path, report: LoadingReport) -> None:
    """Name the subdirectories of `parents` that contain files but no image, since each may be a class."""
    for parent in parents:
        prefix = parent.relative_to(root).parts
        parent_files = (
            ListedFile(parts[len(prefix) :], path) for parts, path in files if parts[: len(prefix)] == prefix
        )
        for name, directory_files in _group_by_directory(parent_files).items():
            if not any(file.is_image for file in directory_files):
                extensions = sorted({get_extension_title(file.path) for file in directory_files})
                report.warnings.append(
                    f"{'/'.join((*prefix, name))}/ is not a class, because none of its {len(directory_files)} files "
                    f"has a supported image extension: {format_truncated_list(extensions)}."
                )
