import json
import random
import shutil

from PIL import Image

from sas.data.dataset import sample_few_shot
from sas.data.images import load_image
from sas.data.loading import ensure_train_test_split, load_dataset
from tests.datasets import list_samples
from tests.images import save_class_directories


def test_automatic_split_ignores_location_and_keeps_copies_together(tmp_path):
    root = save_class_directories(tmp_path / "a", count=10)
    test = list_samples(ensure_train_test_split(load_dataset(root)), "test")
    assert [label for _, label, _ in test] == ["apple"] * 3 + ["leaf"] * 3 + ["plum"] * 3
    assert list_samples(ensure_train_test_split(load_dataset(shutil.move(root, tmp_path / "b"))), "test") == test

    for path in list((tmp_path / "b").glob("*/*.png")):
        load_image(path).resize((120, 108), Image.Resampling.LANCZOS).save(path.with_suffix(".jpg"), quality=98)
    dataset = ensure_train_test_split(load_dataset(tmp_path / "b"))
    train, test = ({sample.path.with_suffix("") for sample in split} for split in (dataset.train, dataset.test))
    assert (len(train), len(test)) == (21, 9)


def test_automatic_split_keeps_subjects_together(tmp_path):
    paths = sorted(save_class_directories(tmp_path, count=10).glob("*/*.png"))
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name},{int(path.stem) // 2}" for path in paths]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,subject", *rows]))
    dataset = ensure_train_test_split(load_dataset(tmp_path / "t.csv"))
    train, test = ({sample.subject for sample in split} for split in (dataset.train, dataset.test))
    assert (len(train), len(test)) == (3, 2)


def test_coop_split_file_reproduces_coop_shots(tmp_path):
    names = ["sea_lion", "missile", "missile"]
    train = [[f"{label}-{index}.jpg", label, names[label]] for index in range(5) for label in (2, 0, 1)]
    (tmp_path / "split_zhou_OxfordPets.json").write_text(json.dumps({"train": train, "val": [], "test": train[:1]}))
    dataset = load_dataset(tmp_path)
    assert dataset.classes.prompts[0] == "a photo of a sea lion, a type of pet."
    assert [class_info.id for class_info in dataset.classes] == ["0", "1", "2"]
    random.seed(3)
    expected = [
        name for label in (2, 0, 1) for name in random.sample([f"{label}-{index}.jpg" for index in range(5)], 2)
    ]
    assert [shot.path.name for shot in sample_few_shot(dataset.train, 2, random.Random(3))] == expected
    assert len(sample_few_shot(dataset.train, 16, random.Random(3))) == 15


def test_waterbirds_reads_metadata_codes(tmp_path):
    rows = ["img_id,img_filename,y,split,place,place_filename", "1,a/1.jpg,1,0,0,/x", "2,a/2.jpg,0,2,1,/y"]
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    dataset = load_dataset(tmp_path)
    assert dataset.classes.names == ["landbird", "waterbird"]
    assert list_samples(dataset) + list_samples(dataset, "test") == [
        ("a/1.jpg", "1", "land"),
        ("a/2.jpg", "0", "water"),
    ]
