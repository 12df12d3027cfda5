"""The supported benchmarks, and their detection from marker files."""

from pathlib import Path

from sas.data.benchmarks import coop, group_robustness
from sas.data.benchmarks.spec import BenchmarkSpec
from sas.data.classes import DEFAULT_TEMPLATE
from sas.errors import SasError

COOP_URL = "github.com/KaiyangZhou/CoOp/blob/main/DATASETS.md"
GROUP_DRO_URL = "github.com/kohpangwei/group_DRO"


def _define_coop_benchmark(
    name: str,
    directory_name: str,
    image_directory: str,
    class_count: int,
    split_sizes: tuple[int, int, int],
    template: str = DEFAULT_TEMPLATE,
) -> BenchmarkSpec:
    """Describe a benchmark whose splits are in CoOp's `split_zhou_NAME.json`."""
    return BenchmarkSpec(
        name=name,
        directory_name=directory_name,
        marker_pattern=f"split_zhou_{name}.json",
        read=coop.read_split_file,
        source_url=COOP_URL,
        image_directory=image_directory,
        template=template,
        class_count=class_count,
        split_sizes=split_sizes,
    )


def _define_imagenet_variant(
    name: str, directory_name: str, image_directory: str, class_count: int, test_size: int
) -> BenchmarkSpec:
    """Describe a test set with one directory per WordNet id."""
    return BenchmarkSpec(
        name=name,
        directory_name=directory_name,
        marker_pattern=f"{image_directory}/n0???????/",
        read=coop.read_imagenet_variant,
        source_url=COOP_URL,
        image_directory=image_directory,
        class_count=class_count,
        split_sizes=(0, 0, test_size),
    )


FEW_SHOT_BENCHMARKS = (
    BenchmarkSpec(
        name="ImageNet",
        directory_name="imagenet",
        marker_pattern="images/train/n0???????/",
        read=coop.read_imagenet,
        source_url=COOP_URL,
        image_directory="images",
        class_count=1000,
        split_sizes=(1281167, 0, 50000),
    ),
    _define_coop_benchmark("Caltech101", "caltech-101", "101_ObjectCategories", 100, (4128, 1649, 2465)),
    _define_coop_benchmark(
        "OxfordPets", "oxford_pets", "images", 37, (2944, 736, 3669), "a photo of a {}, a type of pet."
    ),
    _define_coop_benchmark("StanfordCars", "stanford_cars", ".", 196, (6509, 1635, 8041)),
    _define_coop_benchmark(
        "OxfordFlowers", "oxford_flowers", "jpg", 102, (4093, 1633, 2463), "a photo of a {}, a type of flower."
    ),
    _define_coop_benchmark(
        "Food101", "food-101", "images", 101, (50500, 20200, 30300), "a photo of {}, a type of food."
    ),
    BenchmarkSpec(
        name="FGVCAircraft",
        directory_name="fgvc_aircraft",
        marker_pattern="images_variant_train.txt",
        read=coop.read_aircraft,
        source_url=COOP_URL,
        image_directory="images",
        template="a photo of a {}, a type of aircraft.",
        class_count=100,
        split_sizes=(3334, 3333, 3333),
    ),
    _define_coop_benchmark("SUN397", "sun397", "SUN397", 397, (15880, 3970, 19850)),
    _define_coop_benchmark("DescribableTextures", "dtd", "images", 47, (2820, 1128, 1692), "{} texture."),
    _define_coop_benchmark("EuroSAT", "eurosat", "2750", 10, (13500, 5400, 8100), "a centered satellite photo of {}."),
    _define_coop_benchmark(
        "UCF101", "ucf101", "UCF-101-midframes", 101, (7639, 1898, 3783), "a photo of a person doing {}."
    ),
)
IMAGENET_VARIANTS = (
    BenchmarkSpec(
        name="ImageNetV2",
        directory_name="imagenetv2",
        marker_pattern="imagenetv2-matched-frequency-format-val/",
        read=coop.read_imagenet_v2,
        source_url=COOP_URL,
        image_directory="imagenetv2-matched-frequency-format-val",
        class_count=1000,
        split_sizes=(0, 0, 10000),
    ),
    _define_imagenet_variant("ImageNetSketch", "imagenet-sketch", "images", 1000, 50889),
    _define_imagenet_variant("ImageNetA", "imagenet-adversarial", "imagenet-a", 200, 7500),
    _define_imagenet_variant("ImageNetR", "imagenet-rendition", "imagenet-r", 200, 30000),
)
GROUP_ROBUSTNESS_BENCHMARKS = (
    BenchmarkSpec(
        name="Waterbirds",
        directory_name="waterbird_complete95_forest2water2",
        alternate_directories=("cub/data/waterbird_complete95_forest2water2",),
        marker_pattern="metadata.csv",
        marker_header=b"place_filename",
        read=group_robustness.read_waterbirds,
        source_url=GROUP_DRO_URL,
        class_count=2,
        split_sizes=(4795, 1199, 5794),
    ),
    BenchmarkSpec(
        name="CelebA",
        directory_name="celeba",
        alternate_directories=("celebA", "celebA/data", "celeba/data"),
        marker_pattern="list_attr_celeba.*",
        read=group_robustness.read_celeba,
        source_url=GROUP_DRO_URL,
        image_directory="img_align_celeba",
        class_count=2,
        split_sizes=(162770, 19867, 19962),
    ),
    BenchmarkSpec(
        name="Spawrious",
        directory_name="spawrious224",
        marker_pattern="0/*/dachshund/",
        read=group_robustness.read_spawrious,
        source_url="github.com/aengusl/spawrious",
    ),
    BenchmarkSpec(
        name="CounterAnimal",
        directory_name="counteranimal",
        marker_pattern="LAION-final/",
        read=group_robustness.read_counter_animal,
        source_url="counteranimal.github.io",
        image_directory="LAION-final",
        split_sizes=(0, 0, 13100),
    ),
    BenchmarkSpec(
        name="MetaShift",
        directory_name="metashift",
        marker_pattern="MetaShift-Cat-Dog-indoor-outdoor/",
        read=group_robustness.read_metashift,
        source_url="github.com/YyzHarry/SubpopBench",
        image_directory="MetaShift-Cat-Dog-indoor-outdoor",
    ),
    BenchmarkSpec(
        name="UrbanCars",
        directory_name="urbancars",
        marker_pattern="bg-0.95_co_occur_obj-0.95/",
        read=group_robustness.read_urban_cars,
        source_url="github.com/facebookresearch/Whac-A-Mole",
    ),
)
BENCHMARKS = FEW_SHOT_BENCHMARKS + IMAGENET_VARIANTS + GROUP_ROBUSTNESS_BENCHMARKS


def locate_benchmark(path: Path) -> Path:
    """Return the alternate directory that holds the benchmark named by `path`, if `path` does not; else `path`."""
    for spec in BENCHMARKS:
        if path.name.lower() == spec.directory_name.lower() and not spec.has_marker(path):
            return next(filter(spec.has_marker, (path.parent / name for name in spec.alternate_directories)), path)
    return path


def detect_benchmark(path: Path) -> BenchmarkSpec | None:
    """Return the benchmark stored at `path`, or None. Raise if it has a benchmark's images but not its split file."""
    if path.name in group_robustness.SPAWRIOUS_VARIANTS and not path.exists():
        path = path.parent
    for spec in BENCHMARKS:
        if spec.has_marker(path):
            return spec
    for spec in BENCHMARKS:
        requires_split_file = spec.read is coop.read_split_file and spec.image_directory != "."
        if requires_split_file and path.name == spec.directory_name and (path / spec.image_directory).is_dir():
            raise SasError(f"{path} lacks its split file, {spec.marker_pattern}. Get it from {spec.source_url}.")
    return None
