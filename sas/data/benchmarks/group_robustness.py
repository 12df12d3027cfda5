"""Readers of the benchmarks whose images are annotated with a spurious attribute."""

import re
from collections.abc import Iterable
from pathlib import Path

from sas.data.benchmarks.coop import load_imagenet_classes
from sas.data.benchmarks.spec import BenchmarkSpec
from sas.data.classes import build_label_space
from sas.data.dataset import SPLIT_BY_CODE, Dataset, Sample, Split
from sas.data.image_paths import ImagePathResolver
from sas.data.listing import list_images, list_subdirectories
from sas.data.table_files import read_table
from sas.errors import SasError

SPAWRIOUS_BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
# Per variant: each breed's background in training and in testing, and the minority background of one-to-one variants.
SPAWRIOUS_VARIANTS = {
    "o2o_easy": ("desert jungle dirt snow", "dirt snow desert jungle", "beach"),
    "o2o_medium": ("mountain beach dirt jungle", "jungle dirt beach snow", "desert"),
    "o2o_hard": ("jungle mountain snow desert", "mountain snow desert jungle", "beach"),
    "m2m_easy": ("desert mountain dirt jungle", "dirt jungle mountain desert", None),
    "m2m_medium": ("beach snow mountain desert", "desert mountain beach snow", None),
    "m2m_hard": ("dirt jungle snow beach", "snow beach dirt jungle", None),
}
SPAWRIOUS_MAJORITY_FRACTIONS = (0.97, 0.87)  # per training environment
URBAN_CARS_DIRECTORIES = {
    Split.TRAIN: "bg-0.95_co_occur_obj-0.95/train",
    Split.VALIDATION: "bg-0.5_co_occur_obj-0.5/val",
    Split.TEST: "bg-0.5_co_occur_obj-0.5/test",
}


def read_waterbirds(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read Waterbirds, with the background as the group."""
    samples = _read_binary_table(root / "metadata.csv", "img_filename", "place", ("land", "water"), spec)
    return _build_dataset(spec.name, root, ["landbird", "waterbird"], samples)


def read_metashift(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read SubpopBench's split if its table exists, or else the directories' split, whose test groups are unseen."""
    class_names = ["dog", "cat"]
    if (table_path := root / "metadata_metashift.csv").is_file():
        samples = _read_binary_table(table_path, "filename", "a", ("outdoor", "indoor"), spec)
        return _build_dataset(spec.name, root, class_names, samples)
    samples = [
        (split, Sample(path, label, group))
        for split in (Split.TRAIN, Split.TEST)
        for label, class_name in enumerate(class_names)
        for group in ("indoor", "outdoor")
        if (directory := root / spec.image_directory / split / class_name / f"{class_name}({group})").is_dir()
        for path in list_images(directory)
    ]
    return _build_dataset(f"{spec.name} (folder split)", root, class_names, samples)


def read_celeba(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read CelebA, with `Blond_Hair` as the label and `Male` as the group."""

    def read_list(stem: str) -> list[list[str]]:
        """Read the release's space-separated `.txt` file, or a `.csv` version of it."""
        path = next(root.glob(f"{stem}.[ct][sx][vt]"), root / f"{stem}.txt")
        return [line.replace(",", " ").split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line]

    image_directory = root / spec.image_directory
    if (image_directory / spec.image_directory).is_dir():
        image_directory /= spec.image_directory
    try:
        split_by_file = {
            row[0]: SPLIT_BY_CODE[row[1]] for row in read_list("list_eval_partition") if row[1].isdecimal()
        }
        rows = read_list("list_attr_celeba")
        header = next(row for row in rows if "Blond_Hair" in row)
        # Negative indices, because the release's header has no cell above the file names.
        blond_index = header.index("Blond_Hair") - len(header)
        male_index = header.index("Male") - len(header)
        samples = []
        for row in rows[rows.index(header) + 1 :]:
            group = "male" if row[male_index] == "1" else "female"
            sample = Sample(image_directory / row[0], int(row[blond_index] == "1"), group)
            samples.append((split_by_file[row[0]], sample))
    except (StopIteration, KeyError, IndexError, ValueError) as error:
        raise SasError(
            f"list_attr_celeba and list_eval_partition in {root} are malformed or list different images. "
            f"Get them from {spec.source_url}."
        ) from error
    return _build_dataset(spec.name, root, ["person whose hair is not blond", "person with blond hair"], samples)


def read_urban_cars(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read UrbanCars, with the background and the co-occurring object as the group."""
    samples = [
        (split, Sample(path, int(match[1] == "country"), f"{match[2]} background, {match[3]} object"))
        for split, split_directory in URBAN_CARS_DIRECTORIES.items()
        for directory in list_subdirectories(root / split_directory)
        if (match := re.fullmatch(r"obj-(\w+)_bg-(\w+)_co_occur_obj-(\w+)", directory.name))
        for path in list_images(directory)
        if path.suffix == ".jpg"  # the PNG files are masks
    ]
    return _build_dataset(spec.name, root, ["urban car", "country car"], samples)


def read_counter_animal(root: Path, spec: BenchmarkSpec) -> Dataset:
    """Read CounterAnimal, a test set whose label space is all of ImageNet's classes."""
    samples = tuple(
        Sample(path, int(class_directory.name.split()[0]), group_directory.name.partition("-")[0])
        for class_directory in list_subdirectories(root / spec.image_directory)
        for group_directory in list_subdirectories(class_directory)
        for path in list_images(group_directory)
    )
    return Dataset(name=spec.name, source=root, classes=load_imagenet_classes(root), test=samples)


def read_spawrious(path: Path, spec: BenchmarkSpec) -> Dataset:
    """Read one Spawrious variant. `path` is the directory followed by the variant, as in `spawrious224/o2o_easy`."""
    if path.name not in SPAWRIOUS_VARIANTS:
        raise SasError(
            f"Spawrious has six benchmarks. Name one, as in {path / 'o2o_easy'}: {', '.join(SPAWRIOUS_VARIANTS)}."
        )
    train_backgrounds, test_backgrounds, minority_background = SPAWRIOUS_VARIANTS[path.name]
    class_names = sorted(SPAWRIOUS_BREEDS)

    def list_samples(environment: int, background: str, breed: str) -> list[Sample]:
        image_paths = list_images(path.parent / str(environment) / background / breed)
        return [Sample(image_path, class_names.index(breed), background) for image_path in image_paths]

    split_samples = []
    for breed_index, breed in enumerate(SPAWRIOUS_BREEDS):
        for split, backgrounds in ((Split.TRAIN, train_backgrounds.split()), (Split.TEST, test_backgrounds.split())):
            for environment, majority_fraction in enumerate(SPAWRIOUS_MAJORITY_FRACTIONS):
                if minority_background is None:
                    # Many-to-many: the second environment swaps the backgrounds within each pair of breeds.
                    samples = list_samples(0, backgrounds[breed_index ^ environment], breed)
                else:
                    samples = list_samples(environment, backgrounds[breed_index], breed)
                if minority_background and split is Split.TRAIN:
                    majority_count = int(majority_fraction * len(samples))
                    minority_samples = list_samples(environment, minority_background, breed)
                    samples = samples[:majority_count] + minority_samples[: len(samples) - majority_count]
                split_samples += [(split, sample) for sample in samples]
    return _build_dataset(f"{spec.name} {path.name}", path, class_names, split_samples)


def _build_dataset(
    name: str, source: Path, class_names: Iterable[str], samples: Iterable[tuple[Split, Sample]]
) -> Dataset:
    """Build a dataset whose class ids are the integer labels."""
    classes = build_label_space((str(label), class_name) for label, class_name in enumerate(class_names))
    return Dataset.from_samples(name, source, classes, samples)


def _read_binary_table(
    table_path: Path, path_column: str, group_column: str, group_names: tuple[str, str], spec: BenchmarkSpec
) -> list[tuple[Split, Sample]]:
    """Read a table whose label `y` and group are 0 or 1, and whose `split` is a split code."""
    column_names = (path_column, "y", group_column, "split")
    table = read_table(table_path, {name: name for name in column_names})
    resolver = ImagePathResolver()
    samples = []
    rows = zip(*(table.columns[table.get_required_column(name, name)] for name in column_names), strict=True)
    for index, (path_cell, label, group, split_code) in enumerate(rows):
        if not path_cell or split_code not in SPLIT_BY_CODE or not {label, group} <= {"0", "1"}:
            raise SasError(
                f"{table.describe_row(index)} is not in the format of {spec.name}: it needs a {path_column}, y and "
                f"{group_column} must be 0 or 1, and split must be 0, 1 or 2. See {spec.source_url}."
            )
        image_path = resolver.resolve_path(table_path.parent, path_cell)
        sample = Sample(image_path, int(label), group_names[int(group)], row_index=index)
        samples.append((SPLIT_BY_CODE[split_code], sample))
    return samples
