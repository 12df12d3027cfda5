import os
import shutil
import unicodedata

import pytest

from sas.data.loading import ensure_train_test_split, load_dataset
from sas.data.summary import summarize_dataset
from sas.errors import SasError
from tests.datasets import count_samples, create_files, list_samples, load_with_settings
from tests.images import save_image


def create_classes(root, *parents):
    return create_files(root, *(f"{parent}/{name}/0.jpg" for parent in parents for name in ("cat", "dog")))


def test_class_directories_follow_links_and_skip_hidden_files(tmp_path):
    decomposed = unicodedata.normalize("NFD", "crème brûlée")
    for name in [f"Train/{decomposed}/a.JPG", "Train/002.baby_back_ribs/week 1/b.png", "valid/crème brûlée/c.webp"]:
        save_image(tmp_path / "data" / name)
    for junk in [".DS_Store", "._a.JPG", "Thumbs.db", ".ipynb_checkpoints/a-checkpoint.JPG"]:
        save_image(tmp_path / "junk.png")
        (tmp_path / "data/Train" / decomposed / junk).parent.mkdir(exist_ok=True)
        shutil.copy(tmp_path / "junk.png", tmp_path / "data/Train" / decomposed / junk)
    (tmp_path / "data/Train/soup").symlink_to(save_image(tmp_path / "elsewhere/d.png").parent)
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "elsewhere")
    dataset = load_dataset(tmp_path / "data")
    assert dataset.classes.names == ["baby back ribs", "crème brûlée", "soup"]
    assert [sample.label for sample in dataset.train + dataset.validation] == [0, 1, 2, 1]


def test_class_directories_allow_class_named_train(tmp_path):
    for name in ("train/a.png", "bus/b.png"):
        save_image(tmp_path / name)
    assert load_dataset(tmp_path).classes.names == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/a.png"], "only the class 'cat'"),
        (["a.png", "b.png"], "outside any class directory"),
        (["train/cat/a.png", "train/dog/a.png", "extra/b.png"], "also extra"),
        (["train/cat/a.png", "train/dog/a.png", "test/Dog/a.png"], "classes 'Dog' and 'dog'"),
        (["train/cat/a.png", "train/dog/a.png", "test/eel/a.png"], "no training images: eel"),
        (["cat/train/a.png", "cat/Test/b.png", "dog/a.png"], "cat has split directories of its own"),
        (
            ["pets/train/cat/a.png", "pets/val/cat/b.png", "cars/train/van/a.png"],
            "pets has split directories of its own",
        ),
        (["cat/a.png", "dog/a.png"], "too few different images"),
        (["train/a.png", "test/b.png"], "split directories test, train, whose images have no labels"),
        (["training_set/a.png", "test_set/b.png", "bus/c.png"], "whose images have no labels"),
        (["images/cat/a.png", "masks/cat/a.png"], "images would become a class"),
        (["images/a.png", "plots/b.png", "labels.csv"], "If labels.csv has the labels"),
        (["art/cat/a.png", "art/dog/a.png", "art/eel/a.png", "real/Cat/a.png", "real/dog/a.png"], "layout=domains"),
        ([f"train/{domain}/{name}/a.png" for domain in "xy" for name in ("cat", "dog")], "layout=domains"),
        (["1/a.png", "01/a.png"], "classes .01. and .1."),
    ],
)
def test_class_directories_reject_invalid_layout(files, message, tmp_path):
    for name in files:
        save_image(tmp_path / ".source.png").copy(create_files(tmp_path, name) / name)
    with pytest.raises(SasError, match=message):
        ensure_train_test_split(load_dataset(tmp_path))


@pytest.mark.parametrize(
    ("train_directory", "test_directory"),
    [
        ("training_set", "test_set"),
        ("TrainData", "Test Data"),
        ("train2017", "test2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("data/train/images", "data/test/images"),
    ],
)
def test_split_directories_are_recognized(train_directory, test_directory, tmp_path):
    dataset = load_dataset(create_classes(tmp_path, train_directory, test_directory))
    assert list_samples(dataset) == [(f"{train_directory}/{name}/0.jpg", name, None) for name in ("cat", "dog")]
    assert list_samples(dataset, "test") == [(f"{test_directory}/{name}/0.jpg", name, None) for name in ("cat", "dog")]


def test_classes_with_split_keywords_stay_classes(tmp_path):
    create_files(tmp_path, "bullet_train/images/0.jpg", "test_tube/images/0.jpg")
    assert load_dataset(tmp_path).classes.names == ["bullet train", "test tube"]


@pytest.mark.parametrize("directory", ["test", "test/test", "test/unknown", "test/images", "seg_pred/seg_pred"])
def test_unlabeled_directory_is_set_aside(directory, tmp_path):
    dataset = load_dataset(create_files(create_classes(tmp_path, "train", "valid"), f"{directory}/0.jpg"))
    assert (dataset.classes.names, count_samples(dataset)) == (["cat", "dog"], (2, 2, 0))
    assert dataset.report.warnings[0].startswith(f"The 1 images in {directory.split('/')[0]}/ are unused")


def test_layout_setting_selects_class_level(tmp_path):
    create_classes(tmp_path, "art", "real")
    assert list_samples(load_with_settings(tmp_path, "layout=domains")) == [
        (f"{domain}/{name}/0.jpg", name, domain) for name in ("cat", "dog") for domain in ("art", "real")
    ]
    assert load_with_settings(tmp_path, "layout=classes").classes.names == ["art", "real"]


def test_splits_setting_assigns_directories(tmp_path):
    create_classes(tmp_path, "art", "real", "sketch", "extra")
    dataset = load_with_settings(tmp_path, "splits.train=art,real", "splits.test=Sketch", "splits.unused=extra")
    assert (dataset.classes.names, count_samples(dataset)) == (["cat", "dog"], (4, 0, 2))


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("a (1).png", "a (1)_mask.png"),
        ("a.png", "a_mask_1.png"),
        ("a.jpg", "a_Segmentation.png"),
        ("image_1.jpg", "mask_1.png"),
        ("images/a.jpg", "masks/a.png"),
        ("a.jpg", "ground_truth/a_mask.png"),
    ],
)
def test_masks_are_not_samples(image_name, mask_name, tmp_path):
    create_files(tmp_path, *(f"{label}/{name}" for label in ("cat", "dog") for name in (image_name, mask_name)))
    dataset = load_dataset(tmp_path)
    assert [path for path, _, _ in list_samples(dataset)] == [f"cat/{image_name}", f"dog/{image_name}"]
    assert dataset.report.skipped_counts == {".png masks": 2}


def test_mask_can_be_a_class(tmp_path):
    create_files(tmp_path, "mask/1.jpg", "mask/2_mask.jpg", "no_mask/1.jpg", "face/1.jpg", "face/3_mask.jpg")
    assert count_samples(load_dataset(tmp_path)) == (5, 0, 0)


def test_summary_counts_every_skipped_file(tmp_path):
    create_classes(tmp_path, "train", "test")
    create_files(tmp_path, "train/eel/0.dcm", "train/eel/1.DCM", "train/cat/1.jp2", "LICENSE", ".DS_Store", "cover.png")
    dataset = load_dataset(tmp_path)
    assert summarize_dataset(dataset, max_class_count=1) == [
        "Read as: class directories",
        "Splits: from the directories test, train",
        'Class cat: "a photo of a cat." (2 training, 1 test)',
        "and 1 more classes",
        "Skipped: 2 .dcm, 1 hidden files, 1 without extension, 1 .png",
    ]
    assert dataset.report.warnings == [
        "train/eel/ is not a class, because none of its 2 files has a supported image extension: .dcm."
    ]


def test_non_utf8_class_directory_is_rejected(tmp_path):
    with pytest.raises(SasError, match="not valid UTF-8"):
        load_dataset(create_files(tmp_path, "tea/0.jpg", os.fsdecode(b"caf\xe9/0.jpg")))


def test_column_setting_is_rejected_without_table(tmp_path):
    with pytest.raises(SasError, match="apply to tables"):
        load_with_settings(create_classes(tmp_path, "train"), "label_column=breed")
