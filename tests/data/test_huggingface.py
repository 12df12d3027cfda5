import json
import tarfile
from io import BytesIO
from pathlib import Path

import datasets
import pytest

from sas.cache import get_cache_usage
from sas.data.loading import load_dataset
from sas.errors import SasError
from tests.datasets import count_samples, load_with_settings
from tests.images import save_image

CLASS_NAMES = ["SeaLion", "cat"]
LABELS = {"train": [0, 1, 1], "test": [1, 0]}


@pytest.fixture(autouse=True)
def offline_library(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "library_cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The (image bytes, class id) pairs of each split."""
    path = tmp_path_factory.mktemp("images") / "image.png"
    return {
        split: [
            (save_image(path, seed=(len(split), index)).read_bytes(), CLASS_NAMES[label])
            for index, label in enumerate(labels)
        ]
        for split, labels in LABELS.items()
    }


def read_content(dataset):
    return {
        split: [(sample.path.read_bytes(), dataset.classes[sample.label].id) for sample in dataset.splits[split]]
        for split in LABELS
    }


def build_dataset_dict(expected, labels=LABELS):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASS_NAMES)})
    return datasets.DatasetDict(
        {
            split: datasets.Dataset.from_dict(
                {"img": [{"bytes": content} for content, _ in pairs], "label": labels[split]}, features
            )
            for split, pairs in expected.items()
        }
    )


def save_parquet_shards(directory, expected):
    for split, dataset in build_dataset_dict(expected).items():
        dataset.to_parquet(directory / f"data/{split}-00000-of-00001.parquet")


def save_webdataset_shards(directory, expected):
    for split, pairs in expected.items():
        (directory / split).mkdir(parents=True)
        for index, (content, class_id) in enumerate(pairs):
            with tarfile.open(directory / split / f"shard-{index:04}.tar", "w") as archive:
                for extension, member_content in (("png", content), ("json", json.dumps({"label": class_id}).encode())):
                    member = tarfile.TarInfo(f"{index}.{extension}")
                    member.size = len(member_content)
                    archive.addfile(member, BytesIO(member_content))


def save_to_disk(directory, expected):
    build_dataset_dict(expected).save_to_disk(directory)


def save_imagefolder(directory, expected):
    for split, pairs in expected.items():
        (directory / split).mkdir(parents=True)
        for index, (content, _) in enumerate(pairs):
            (directory / split / f"{index}.png").write_bytes(content)
        rows = [f"{index}.png,{class_id}" for index, (_, class_id) in enumerate(pairs)]
        (directory / split / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))


@pytest.mark.parametrize("save", [save_parquet_shards, save_webdataset_shards, save_to_disk, save_imagefolder])
def test_local_formats_give_same_samples(save, expected, tmp_path):
    save(tmp_path / "pets", expected)
    dataset = load_dataset(tmp_path / "pets")
    assert (dataset.name, dataset.classes.names, read_content(dataset)) == ("pets", ["Sea Lion", "cat"], expected)


def test_imagefolder_agrees_with_library(expected, tmp_path):
    save_imagefolder(tmp_path / "pets", expected)
    library_splits = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "pets"))
    assert read_content(load_dataset(tmp_path / "pets")) == {
        split: [(Path(row["image"]["path"]).read_bytes(), row["label"]) for row in dataset.data.to_pylist()]
        for split, dataset in library_splits.items()
    }


def test_evicted_image_is_extracted_again(expected, tmp_path):
    save_to_disk(tmp_path / "pets", expected)
    load_dataset(tmp_path / "pets").train[1].path.unlink()
    assert read_content(load_dataset(tmp_path / "pets")) == expected
    assert ("datasets", 5) in [(kind, file_count) for kind, file_count, _ in get_cache_usage()]


@pytest.mark.parametrize("name", ["hf:owner/pets@v1", "hf://datasets/owner/pets@v1", "/data/root/hf:owner/pets@v1"])
def test_hub_name_is_loaded_without_unlabeled_split(name, expected, tmp_path, monkeypatch):
    build_dataset_dict(expected, LABELS | {"test": [-1, -1]}).save_to_disk(tmp_path / "hub")
    calls = []

    def load_from_hub(repository, subset, revision):
        calls.append((repository, subset, revision))
        return datasets.load_from_disk(tmp_path / "hub")

    monkeypatch.setattr(datasets, "load_dataset", load_from_hub)
    dataset = load_with_settings(Path(name), "subset=small")
    assert (calls, count_samples(dataset)) == ([("owner/pets", "small", "v1")], (3, 0, 0))
    assert "test rows without labels" in dataset.report.warnings[0]


def test_shard_of_unknown_split_is_refused(expected, tmp_path):
    save_parquet_shards(tmp_path / "pets", expected)
    (tmp_path / "pets/data/test-00000-of-00001.parquet").copy(tmp_path / "pets/data/extra-00000-of-00001.parquet")
    with pytest.raises(SasError, match="has the splits extra"):
        load_dataset(tmp_path / "pets")
    assert read_content(load_with_settings(tmp_path / "pets", "splits.unused=extra")) == expected
