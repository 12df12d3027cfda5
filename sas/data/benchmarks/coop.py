"""Readers of the few-shot benchmarks and ImageNet variants in CoOp's directory layout."""

import json
from pathlib import Path

from sas.data.benchmarks.spec import BenchmarkSpec
from sas.data.classes import LabelSpace, build_label_space
from sas.data.dataset import Dataset, Sample, Split
from sas.data.listing import list_images, list_subdirectories
from sas.errors import SasError, get_error_summary


def read_split_file(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read `split_zhou_NAME.json`, which lists [image path, label, class name] for each split."""
    path = root / spec.marker_pattern
    try:
        content = json.loads(path.read_bytes())
        name_by_id = dict(sorted((int(class_id), name) for split in Split for _, class_id, name in content[split]))
    except (ValueError, KeyError, TypeError) as error:
        raise SasError(
            f"{path} is not a CoOp split file ({get_error_summary(error)}). Get it from {spec.source_url}."
        ) from error
    label_by_id = {class_id: label for label, class_id in enumerate(name_by_id)}
    image_directory = root / spec.image_directory
    samples = (
        (split, Sample(image_directory / relative_path, label_by_id[int(class_id)]))
        for split in Split
        for relative_path, class_id, _ in content[split]
    )
    classes = build_label_space(((str(class_id), name) for class_id, name in name_by_id.items()), spec.template)
    return Dataset.from_samples(spec.name, root, classes, samples)


def read_aircraft(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read FGVC-Aircraft's official variant lists."""
    label_by_variant = {variant: label for label, variant in enumerate(_read_lines(root / "variants.txt"))}
    samples = []
    for split in Split:
        path = root / f"images_variant_{split}.txt"
        for line in _read_lines(path):
            stem, _, variant = line.partition(" ")
            if variant not in label_by_variant:
                raise SasError(f"{path} names '{variant}', which variants.txt lacks. Get both from {spec.source_url}.")
            samples.append((split, Sample(root / spec.image_directory / f"{stem}.jpg", label_by_variant[variant])))
    classes = build_label_space(((str(label), variant) for variant, label in label_by_variant.items()), spec.template)
    return Dataset.from_samples(spec.name, root, classes, samples)


def load_imagenet_classes(root: Path) -> LabelSpace:
    """Return the classes by WordNet id, named by `root/classnames.txt` or else by OpenAI's list for CLIP."""
    if (root / "classnames.txt").is_file():
        return build_label_space(line.partition(" ")[::2] for line in _read_lines(root / "classnames.txt"))
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return build_label_space(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def read_imagenet(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read ImageNet. Its `val` directory is the test split, so there is no validation split."""
    image_directory = root / spec.image_directory
    classes = _select_present_classes(load_imagenet_classes(root), image_directory / "train")
    train = _read_wordnet_directories(image_directory / "train", classes)
    test = _read_wordnet_directories(image_directory / "val", classes)
    return Dataset(name=spec.name, source=root, classes=classes, train=train, test=test)


def read_imagenet_variant(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read a test set whose label space is the classes that it contains: 200 for ImageNet-A and ImageNet-R."""
    classes = _select_present_classes(load_imagenet_classes(root), root / spec.image_directory)
    test = _read_wordnet_directories(root / spec.image_directory, classes)
    return Dataset(name=spec.name, source=root, classes=classes, test=test)


def read_imagenet_v2(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read ImageNetV2, whose directory names are integer labels."""
    classes = load_imagenet_classes(root)
    test = _list_samples([root / spec.image_directory / str(label) for label in range(len(classes))])
    return Dataset(name=spec.name, source=root, classes=classes, test=test)


def _select_present_classes(classes: LabelSpace, parent: Path) -> LabelSpace:
    """Return the classes that have a subdirectory in `parent`."""
    name_by_id = {class_info.id: class_info.name for class_info in classes}
    wordnet_ids = [directory.name for directory in list_subdirectories(parent)]
    if unknown_ids := [wordnet_id for wordnet_id in wordnet_ids if wordnet_id not in name_by_id]:
        raise SasError(f"{parent / unknown_ids[0]} is not an ImageNet class. Remove it, or add it to classnames.txt.")
    return build_label_space((wordnet_id, name_by_id[wordnet_id]) for wordnet_id in wordnet_ids)


def _read_wordnet_directories(parent: Path, classes: LabelSpace) -> tuple[Sample, ...]:
    samples = _list_samples([parent / class_info.id for class_info in classes])
    if not samples:
        raise SasError(
            f"{parent} has no class directories with images. Move its images to one directory per WordNet id."
        )
    return samples


def _list_samples(class_directories: list[Path]) -> tuple[Sample, ...]:
    """Label each image with the index of its directory. Missing directories are skipped."""
    return tuple(
        Sample(path, label)
        for label, directory in enumerate(class_directories)
        if directory.is_dir()
        for path in list_images(directory)
    )


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
