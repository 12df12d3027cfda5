import pytest

from sas.data.attributes import Attribute
from sas.data.class_names import build_named_classes, is_identifier, read_class_names
from sas.data.loading import load_dataset
from sas.errors import SasError
from sas.probing.attribute_file import read_attributes
from tests.datasets import create_files, load_with_settings


@pytest.mark.parametrize(
    ("class_ids", "expected_names"),
    [
        (["AnnualCrop", "NoTumor", "TVMonitor"], ["Annual Crop", "No Tumor", "TV Monitor"]),
        (["iPhone", "McLaren", "MacBook Pro", "SUVs", "NaCl"], ["iPhone", "McLaren", "MacBook Pro", "SUVs", "NaCl"]),
        (["0_cat", "1_sea_lion"], ["cat", "sea lion"]),
        (["03 - cat", "17 - dog"], ["cat", "dog"]),
        (["001.Black_Tern", "soup"], ["Black Tern", "soup"]),
        (["1_star", "2_stars"], ["1 star", "2 stars"]),
        (["2012 Audi", "2007 BMW"], ["2012 Audi", "2007 BMW"]),
        (["n01440764", "n02085620-Chihuahua", "n00007846"], ["tench", "Chihuahua", "person"]),
    ],
)
def test_class_ids_become_words(class_ids, expected_names):
    classes = build_named_classes(class_ids)
    assert (classes.names, [class_info.id for class_info in classes]) == (expected_names, class_ids)


def test_is_identifier_separates_codes_from_words():
    assert all(map(is_identifier, ["7", "-1", "0.5", "class_3", "c0", "n99999999", "3fa85f64c1", "/m/01g317"]))
    assert not any(map(is_identifier, ["cat", "A", "Boeing 747", "deadbeef", "猫", "digit 3"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.json", '{"2": "sea lion", "1": "no", "3": "unused"}'),
        ("names.json", '["no", "sea_lion"]'),
        ("names.json", '{"no": 1, "sea lion": 2}'),
        ("config.json", '{"id2label": {"1": "no", "2": "sea lion"}, "dim": 3}'),
        ("names.yaml", "1: no\n02: sea lion"),
        ("names.txt", "\ufeffno\r\nsea lion\r\n"),
        ("names.txt", "1 001.no\n2\tsea lion"),
        ("names.csv", "ClassId;Name\n2;sea lion\n1;no"),
    ],
)
def test_class_name_file_formats_agree(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_class_names(tmp_path / name, ["1", "2"]) == ["no", "sea lion"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("names.json", '{"1": "cat"}', "no name for the class ids 2"),
        ("names.json", '{"1": "cat", "1": "eel", "2": "dog"}', "both 'cat' and 'eel'"),
        ("names.json", '{"1": "cat",', "not valid JSON"),
        ("names.txt", "cat\ndog\neel", "not their positions"),
        ("names.txt", "1 cat\n2 dog\n1 eel", "both 'cat' and 'eel'"),
    ],
)
def test_invalid_class_name_file_is_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(SasError, match=message):
        read_class_names(tmp_path / name, ["1", "2"])


def test_numeric_classes_warn_until_named(tmp_path):
    create_files(tmp_path, "1/a.jpg", "10/a.jpg", "2/a.jpg")
    (tmp_path / "names.json").write_text('{"1": "tulip", "2": "crocus", "10": "poppy"}')
    dataset = load_dataset(tmp_path)
    assert dataset.unnamed_class_ids == {"1", "2", "10"}
    assert "data.class_names=FILE" in dataset.report.warnings[0]
    dataset = load_with_settings(tmp_path, "class_names=names.json")
    assert [(info.id, info.name) for info in dataset.classes] == [("1", "tulip"), ("10", "poppy"), ("2", "crocus")]
    assert (dataset.unnamed_class_ids, dataset.report.warnings) == (set(), [])


def test_attribute_file_accepts_earlier_names_and_no_break_spaces(tmp_path):
    (tmp_path / "a.yaml").write_text("01 cat:\n\xa0\xa0spurious:\n    snow:\xa00.8\n02_SeaLion: {name: 02 SeaLion}")
    attributes = read_attributes(tmp_path / "a.yaml", build_named_classes(["01_cat", "02_SeaLion"]))
    assert [entry.name for entry in attributes.values()] == ["cat", "Sea Lion"]
    assert attributes["01_cat"].spurious == (Attribute("snow", 0.8),)
