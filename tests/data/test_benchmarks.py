import shutil
from collections import Counter
from itertools import product

import pytest

from sas.data.benchmarks.group_robustness import SPAWRIOUS_BREEDS
from sas.data.benchmarks.registry import FEW_SHOT_BENCHMARKS, IMAGENET_VARIANTS
from sas.data.checks import check_data
from sas.data.loading import load_dataset
from sas.errors import SasError
from tests.datasets import create_files


def count_groups(dataset, split):
    return Counter((dataset.classes[sample.label].name, sample.group) for sample in dataset.splits[split])


@pytest.mark.parametrize("spec", FEW_SHOT_BENCHMARKS + IMAGENET_VARIANTS, ids=lambda spec: spec.name)
def test_load_dataset_reads_coop_benchmark(spec, coop_root):
    dataset = load_dataset(coop_root / spec.directory_name)
    names = ["leaf", "sea lion"] if spec.name in ("ImageNetA", "ImageNetR") else ["apple", "leaf", "plum", "sea lion"]
    assert (dataset.name, dataset.classes.names) == (spec.name, names)
    assert dataset.classes[0].template == spec.template
    assert [sample.label for sample in dataset.test] == [label for label in range(len(names)) for _ in range(2)]
    assert all(sample.path.is_file() for split in dataset.splits.values() for sample in split)
    assert bool(dataset.validation) != spec.name.startswith("ImageNet")


def test_imagenet_v2_uses_numeric_label_order_and_builtin_names(tmp_path):
    create_files(
        tmp_path / "imagenetv2-matched-frequency-format-val", "10/a.jpeg", "2/a.jpeg", "657/a.jpeg", "744/a.jpeg"
    )
    dataset = load_dataset(tmp_path)
    class_infos = [dataset.classes[sample.label] for sample in dataset.test]
    assert [class_info.name for class_info in class_infos] == ["great white shark", "brambling", "missile", "missile"]
    assert len({class_info.id for class_info in dataset.classes}) == 1000


def test_counter_animal_reads_groups_from_directories(tmp_path):
    create_files(tmp_path / "LAION-final", "9 ostrich/common-ground/a.jpg", "9 ostrich/counter-water/a.jpg")
    assert count_groups(load_dataset(tmp_path), "test") == {("ostrich", "common"): 1, ("ostrich", "counter"): 1}


@pytest.mark.parametrize(
    ("suffix", "attributes", "partition"),
    [
        ("csv", "image_id,Blond_Hair,Male\n1.jpg,1,-1\n2.jpg,-1,1\n", "image_id,partition\n1.jpg,0\n2.jpg,2\n"),
        ("txt", "2\nBlond_Hair Male \n1.jpg  1 -1\n2.jpg -1  1\n", "1.jpg 0\n2.jpg 2\n"),
    ],
)
def test_celeba_reads_csv_and_text_lists(suffix, attributes, partition, tmp_path):
    (tmp_path / f"list_attr_celeba.{suffix}").write_text(attributes)
    (tmp_path / f"list_eval_partition.{suffix}").write_text(partition)
    dataset = load_dataset(tmp_path)
    assert count_groups(dataset, "train") == {("person with blond hair", "female"): 1}
    assert count_groups(dataset, "test") == {("person whose hair is not blond", "male"): 1}


def test_metashift_prefers_metadata_table(tmp_path):
    create_files(
        tmp_path / "MetaShift-Cat-Dog-indoor-outdoor", "train/cat/cat(indoor)/a.jpg", "test/dog/dog(indoor)/b.jpg"
    )
    assert count_groups(load_dataset(tmp_path), "test") == {("dog", "indoor"): 1}
    (tmp_path / "metadata_metashift.csv").write_text("id,filename,split,y,a\n0,a.jpg,2,1,0\n")
    assert count_groups(load_dataset(tmp_path), "test") == {("cat", "outdoor"): 1}


def test_urban_cars_skips_masks(tmp_path):
    group_directory = "obj-country_bg-urban_co_occur_obj-country"
    for parent in ("bg-0.95_co_occur_obj-0.95/train", "bg-0.5_co_occur_obj-0.5/val", "bg-0.5_co_occur_obj-0.5/test"):
        create_files(tmp_path / parent / group_directory, "0.jpg", "0_mask.png")
    assert count_groups(load_dataset(tmp_path), "val") == {("country car", "urban background, country object"): 1}


def test_spawrious_builds_variant_groups(tmp_path):
    backgrounds = ("desert", "jungle", "dirt", "mountain", "snow", "beach")
    for environment, background, breed in product("01", backgrounds, SPAWRIOUS_BREEDS):
        create_files(tmp_path / environment / background / breed, *(f"{index}.png" for index in range(10)))
    one_to_one, many_to_many = (load_dataset(tmp_path / name) for name in ("o2o_easy", "m2m_hard"))
    assert (
        count_groups(one_to_one, "train")["corgi", "snow"],
        count_groups(one_to_one, "train")["corgi", "beach"],
    ) == (9 + 8, 1 + 2)
    assert count_groups(one_to_one, "test")["corgi", "jungle"] == 20
    assert {background for breed, background in count_groups(many_to_many, "train") if breed == "bulldog"} == {
        "dirt",
        "jungle",
    }
    assert {background for breed, background in count_groups(many_to_many, "test") if breed == "bulldog"} == {
        "snow",
        "beach",
    }
    with pytest.raises(SasError, match="six benchmarks"):
        load_dataset(tmp_path)


def test_load_dataset_rejects_benchmark_root(coop_root):
    with pytest.raises(SasError, match="holds whole datasets"):
        load_dataset(coop_root)


def test_check_data_lists_every_problem_in_benchmark_root(coop_root, tmp_path):
    for name in ("oxford_pets", "eurosat"):
        shutil.copytree(coop_root / name, tmp_path / name)
    images = tmp_path / "oxford_pets/images"
    (images / "train00.jpg").unlink()
    (images / "test30.jpg").unlink()
    (images / "val10.jpg").write_text("broken")
    shutil.copy(images / "train20.jpg", images / "test20.jpg")
    (tmp_path / "eurosat/split_zhou_EuroSAT.json").unlink()
    text = "\n".join(
        line for report in check_data(tmp_path) for line in (report.title, *report.problems, *report.notes)
    )
    for expected in [
        "train00.jpg is missing",
        "test30.jpg is missing",
        "val10.jpg (cannot identify",
        "test20.jpg is a copy of the training image",
        "4 classes, and the published set has 37",
        "8 test images, and the published set has 3669",
        "lacks its split file, split_zhou_EuroSAT.json",
        "StanfordCars: not here",
        "OxfordPets comes from github.com/KaiyangZhou/CoOp",
    ]:
        assert expected in text


@pytest.mark.parametrize("name", ["celeba", "celebA"])
def test_celeba_is_found_in_group_dro_layout(name, tmp_path):
    directory = create_files(tmp_path / "celebA/data", "img_align_celeba/1.jpg")
    (directory / "list_attr_celeba.csv").write_text("image_id,Blond_Hair,Male\n1.jpg,1,-1\n")
    (directory / "list_eval_partition.csv").write_text("image_id,partition\n1.jpg,0\n")
    assert load_dataset(tmp_path / name).train[0].path == directory / "img_align_celeba/1.jpg"
    assert "CelebA: 2 classes; 1 train, 0 val, 0 test" in [report.title for report in check_data(tmp_path, quick=True)]
